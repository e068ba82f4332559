from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies.replica import State
from tests.policies.fleets import TPU, dispatcher, gpu, hosted, job, tariff, tpu

SEED = frozenset({"seeded-sampling"})


def chosen(fleet, request, now_s=0.0):
    placement = fleet.place(request, now_s)
    fleet.ended(placement, now_s)
    return placement.replica.name


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [((2048, 28), "tpu"), ((30_000, 50), "tpu"), ((8192, 1024), "gpu"), ((4000, 4000), "gpu")],
)
def test_an_idle_fleet_sends_each_shape_where_its_fare_is_lowest(tokens, expected):
    assert chosen(dispatcher(tpu(), gpu()), job(*tokens)) == expected


@given(st.integers(1, 60_000), st.integers(0, 4000))
def test_with_room_everywhere_the_lowest_fare_wins(input_tokens, output_tokens):
    placement = dispatcher(tpu(), gpu()).place(job(input_tokens, output_tokens), 0.0)
    assert placement.quote.fare_nano <= placement.runner_up.fare_nano
    assert placement.quote.queue_price_nano == pytest.approx(0, abs=1e-6)


def test_a_price_change_moves_traffic():
    cheap, other = tpu(), gpu()
    fleet = dispatcher(cheap, other)
    cheap.set_tariff(tariff(TPU, 10.80))
    fleet.set_fleet([cheap, other])
    assert chosen(fleet, job(2048, 28)) == "gpu"


def test_a_burst_starts_on_the_cheap_backend_and_spills():
    fleet = dispatcher(tpu(), gpu())
    names = [fleet.place(job(2048, 28), 0.0).replica.name for _ in range(40)]
    assert names[:3] == ["tpu"] * 3
    assert 15 <= names.count("gpu") <= 25


def test_a_queue_that_others_made_spills_traffic_until_it_clears():
    cheap = gpu("cheap", 2.0)
    fleet = dispatcher(cheap, gpu("dear", 8.0))
    for now_s in (0.0, 0.5):
        fleet.scraped(cheap, 8, 40, 0.1, None, now_s)
    assert chosen(fleet, job(200, 100), 0.6) == "dear"
    fleet.scraped(cheap, 0, 0, 0.0, None, 1.0)
    assert chosen(fleet, job(200, 100), 1.1) == "cheap"


def test_a_stale_scrape_is_forgotten():
    cheap = gpu("cheap", 2.0)
    fleet = dispatcher(cheap, gpu("dear", 8.0))
    fleet.scraped(cheap, 256, 400, 0.9, None, 0.0)
    assert [chosen(fleet, job(200, 100), now_s) for now_s in (1.0, 10.0)] == ["dear", "cheap"]


def test_the_gateway_s_own_requests_are_not_counted_twice_by_a_scrape():
    only = gpu()
    fleet = dispatcher(only)
    placements = [fleet.place(job(100, 100), 0.0) for _ in range(5)]
    fleet.ended(placements[0], 0.1)  # after vLLM took its figures
    fleet.scraped(only, 7, 0, 0.01, None, 0.2)
    assert (only.load.own_sequences, only.load.other_sequences) == (4, 2)


def test_overdue_first_tokens_show_the_queue_of_a_backend_with_no_metrics():
    fleet = dispatcher(gpu("cheap", 2.0), gpu("dear", 8.0))
    stuck = fleet.place(job(200, 100), 0.0)
    assert [chosen(fleet, job(200, 100), now_s) for now_s in (0.01, 5.0)] == ["cheap", "dear"]
    fleet.first_token(stuck, 5.0)
    assert chosen(fleet, job(200, 100), 5.1) == "cheap"


@pytest.mark.parametrize("usd_per_hour", [7.98, 0])
@pytest.mark.parametrize("burst", [True, False])
def test_equal_replicas_share_evenly(usd_per_hour, burst):
    fleet = dispatcher(*(gpu(name, usd_per_hour) for name in "abcd"))
    if burst:
        shares = Counter(fleet.place(job(500, 100), 0.0).replica.name for _ in range(200))
    else:
        shares = Counter(chosen(fleet, job(500, 100), float(second)) for second in range(200))
    assert all(45 <= shares[name] <= 55 for name in "abcd")


def test_ties_are_random():
    replicas = [gpu(name) for name in "abcd"]
    fleet = dispatcher(*replicas)
    assert {chosen(fleet, job(500, 100), hour * 3600.0) for hour in range(40)} == set("abcd")


def test_a_feature_that_a_tpu_lacks_goes_elsewhere_while_it_can():
    other = gpu()
    fleet = dispatcher(tpu(unsupported=SEED), other)
    placement = fleet.place(job(2048, 28, features=SEED), 0.0)
    assert (placement.replica.name, placement.passed_over) == ("gpu", [("tpu", "cannot do seeded-sampling")])
    other.state = State.UNHEALTHY
    assert chosen(fleet, job(2048, 28, features=SEED)) == "tpu"


@pytest.mark.parametrize(("tokens", "expected"), [(1000, "short"), (5000, "long"), (50_000, "long")])
def test_a_prompt_goes_where_it_fits_or_else_to_the_longest_context(tokens, expected):
    fleet = dispatcher(gpu("short", 1.0, context=2048), gpu("long", 9.0, context=8192))
    assert chosen(fleet, job(tokens, 10)) == expected


def test_a_failing_backend_is_the_last_resort():
    other = gpu("dear", 9.0)
    fleet = dispatcher(gpu("cheap", 1.0, state=State.FAILING), other)
    assert chosen(fleet, job(100, 10)) == "dear"
    other.state = State.UNHEALTHY
    assert chosen(fleet, job(100, 10)) == "cheap"


def test_a_refusal_gives_each_backend_s_reason():
    fleet = dispatcher(gpu("a", state=State.STARTING), gpu("b"), gpu("c"), hosted("d"))
    assert fleet.place(job(100, 10, pinned_to=frozenset("abd"), tried=("b",)), 0.0) == [
        ("a", "starting"),
        ("b", "already tried"),
        ("c", "tenant is pinned elsewhere"),
        ("d", "tenant lacks allow_hosted"),
    ]


def test_a_hosted_backend_takes_only_what_would_be_late_and_only_by_permission():
    fleet = dispatcher(gpu(), hosted())
    names = [fleet.place(job(4000, 100, allow_hosted=True), 0.0).replica.name for _ in range(30)]
    assert names[:10] == ["gpu"] * 10
    assert names[-5:] == ["hosted"] * 5
    assert chosen(fleet, job(4000, 100)) == "gpu"


def test_with_no_rented_hardware_the_cheapest_hosted_backend_needs_no_permission():
    assert chosen(dispatcher(hosted("dear", 9000), hosted("cheap", 3000)), job(1000, 100)) == "cheap"


def test_live_token_prices_have_a_fare_and_a_queue_part():
    only = tpu()
    fleet = dispatcher(only)
    idle_prefill, idle_decode = fleet.token_prices(only, 0.0)
    assert idle_prefill.fare_nano == pytest.approx((45e-6 + 3.5e-9 * 512) * 1e6 * 5.4e9 / 3600)
    assert (idle_prefill.queue_nano, idle_decode.queue_nano) == (0, 0)
    for _ in range(100):
        fleet.first_token(fleet.place(job(1000, 500), 0.0), 0.0)
    prefill, decode = fleet.token_prices(only, 0.0)
    assert (prefill.fare_nano, decode.fare_nano) == (idle_prefill.fare_nano, idle_decode.fare_nano)
    assert decode.queue_nano > decode.fare_nano
    assert prefill.queue_nano > 0


@given(st.lists(st.tuples(st.sampled_from("aafe"), st.integers(0, 9999), st.floats(0, 3)), max_size=60))
def test_load_returns_to_nothing_whatever_the_order_of_events(events):
    replicas = [tpu(), gpu()]
    fleet, running, now_s = dispatcher(*replicas), [], 0.0
    for kind, number, wait_s in events:
        now_s += wait_s
        if kind == "a":
            running.append(fleet.place(job(number + 1, number % 700, streamed=bool(number % 2)), now_s))
            assert running[-1].quote.queue_price_nano >= -1e-6
        elif running and kind == "f":
            fleet.first_token(running[number % len(running)], now_s)
        elif running:
            fleet.ended(running.pop(number % len(running)), now_s)
    for placement in running:
        fleet.ended(placement, now_s)
    for load in (replica.load for replica in replicas):
        assert (load.requests, load.sequences, load.kv_tokens, load.backlog_s(now_s)) == (0, 0, 0, 0)
