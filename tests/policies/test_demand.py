from policies.demand import demands_by_model
from policies.replica import Replica
from policies.targets import LatencyTargets
from tests.policies.fleets import GPU, tariff


def test_models_that_share_a_backend_share_a_demand_which_outlives_a_change_of_fleet():
    served = [["base"], ["other"], ["lora"], ["base", "lora"]]
    fleet = [Replica(str(n), tariff(GPU, 1), dict.fromkeys(models)) for n, models in enumerate(served)]
    demands = demands_by_model(fleet, {}, LatencyTargets())
    assert demands["base"] is demands["lora"] is not demands["other"]
    assert (demands["base"].backends, demands["other"].backends) == (3, 1)
    apart = demands_by_model(fleet[:3], demands, LatencyTargets())
    assert demands["base"] is apart["base"] is not apart["lora"]
