from policies.filters import EXPIRES_FIRST, EXPIRES_SOON
from tests.policies.fleets import chosen, dispatcher, gpu, job, place


def expiring(name="flex", in_s=20.0):
    replica = gpu(name, usd_per_hour=1)
    replica.expires_s = in_s
    return replica


def test_a_backend_is_used_until_it_nearly_expires_by_requests_that_are_sure_to_end():
    fleet = dispatcher(expiring(), gpu("lasting"))
    assert chosen(fleet, job(100, 20, -600.0)) == "flex"
    assert chosen(fleet, job(100, 20, limit_tokens=50)) == "flex"
    unlimited = place(fleet, job(100, 20))
    assert (unlimited.replica.name, unlimited.passed_over) == ("lasting", [("flex", EXPIRES_SOON)])


def test_the_last_backend_takes_what_should_end_in_time_and_nothing_else():
    fleet = dispatcher(expiring())
    assert chosen(fleet, job(100, 1000)) == "flex"
    for late in (job(100, 2000), job(1, 1, 20.0)):
        assert fleet.submit(late, late.arrived_s).passed_over == [("flex", EXPIRES_FIRST)]
