import pytest

from policies import prefix_index
from policies.prefix_index import Prefix, PrefixIndex
from policies.profile import Shape
from policies.room import Reading
from policies.settings import TenantTerms
from tests.policies.fleets import dispatcher, gpu, job, place

ENDS = range(1000, 10**6, 1000)
ON_DEAR = TenantTerms("t", pinned_to=frozenset({"dear"}))


def blocks(*hashes):
    return Prefix(hashes, ENDS)


def test_the_longest_known_start_matches():
    index = PrefixIndex()
    index.hold(blocks(1, 2, 3))
    matches = [index.matched_tokens(blocks(*each), 0) for each in ((1, 2, 3, 4), (1, 2, 9), (1,), (9, 8))]
    assert matches == [3000, 2000, 1000, 0]


def test_a_block_is_gone_once_more_has_been_released_since_than_there_is_free_space():
    index = PrefixIndex()
    index.release(blocks(1, 2), 2000, 100_000)
    index.release(None, 30_000, 100_000)
    assert [index.matched_tokens(blocks(1, 2), free) for free in (40_000, 20_000)] == [2000, 0]


def test_the_index_is_bounded(monkeypatch):
    monkeypatch.setattr(prefix_index, "MAX_BLOCKS", 100)
    index = PrefixIndex()
    for number in range(5000):
        index.hold(blocks(*range(10 * number, 10 * number + 10)))
    assert len(index.newer) + len(index.older) <= 220
    assert index.matched_tokens(blocks(49_990, 49_991), 0) == 2000


def turn(fleet, now_s, reported_tokens, **more):
    placement = place(fleet, job(8000, 10, now_s, prefix=blocks(*range(1, 9)), **more))
    used = Shape(8000, 10, reported_tokens or 0)
    fleet.ended(placement, now_s, used, cached_is_reported=reported_tokens is not None)
    return placement


def test_a_likely_hit_lowers_the_fare_until_the_backend_denies_it():
    fleet = dispatcher(gpu("cheap", 6.0), gpu("dear", 8.0), learn=False)
    turn(fleet, 0.0, 0, tenant=ON_DEAR)
    assert {turn(fleet, float(second), 7999).replica.name for second in range(1, 5)} == {"dear"}
    assert [turn(fleet, float(second), 0).replica.name for second in range(5, 30)][-1] == "cheap"


@pytest.mark.parametrize(("hit_tokens", "trusted"), [(8000, True), (0, False)])
def test_without_reports_the_index_is_checked_against_vllm_s_counter(hit_tokens, trusted):
    only = gpu()
    fleet = dispatcher(only)
    for number in range(10):
        turn(fleet, 3.0 * number, None)
        fleet.scraped(
            only, Reading(0, 0, 0.0, None, 8000 * number, hit_tokens * number, 10 * number), 3.0 * number + 1
        )
    assert only.cache.trust == pytest.approx(float(trusted), abs=0.1)


def test_a_prompt_that_was_never_computed_is_not_thought_cached():
    fleet = dispatcher(gpu())
    fleet.ended(place(fleet, job(8000, 10, prefix=blocks(*range(1, 9)))), 0.001)
    assert turn(fleet, 1.0, 0).quote.cached_tokens == 0


def test_a_restart_empties_the_index():
    only = gpu()
    fleet = dispatcher(only)
    turn(fleet, 0.0, 0)
    for now_s, generated in ((1.0, 500), (4.0, 0)):
        fleet.scraped(only, Reading(0, 0, generation_tokens_total=generated), now_s)
    assert turn(fleet, 5.0, 0).quote.cached_tokens == 0
