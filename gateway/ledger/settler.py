"""Deciding which slices to settle now.

An attempt's weight is known only when it ends, so:

- A slice is settled for good once every running gateway has sent a later heartbeat and nothing that ran in
  it is still running. Only a late fact reopens it.
- A slice that has to wait is drafted, once, as if the running requests had been interrupted at the last
  heartbeat. Drafts keep reports current and add up like any other slice.

So a slice is normally computed once, and twice under a long request, however long that runs.
"""

from collections.abc import Iterator
from functools import cached_property

from sqlalchemy import Connection

from gateway.ledger.boots import unclosed_boots
from gateway.ledger.claims import claims_by_backend, first_claimed_minute_us, load_claims
from gateway.ledger.fusing import settle_fused
from gateway.ledger.grid import ROLLUP_US, SLICE_US, floor_to
from gateway.ledger.open_requests import load_cut_short, oldest_open_us
from gateway.ledger.settlement import Claim
from gateway.ledger.slices import replace_slices, replace_unused_rollups
from gateway.ledger.unsettled import Stretch, mark_drafted, mark_settled, unsettled_stretches
from gateway.ledger.usage import group_requests, number_accounts
from gateway.ledger.watermarks import PRUNED, load_watermark

CLAIMS_A_STEP = 4_000
UNUSED_ROLLUPS_A_STEP = 384
SHARES_A_STEP = 40_000  # a claim has one in each slice that it touches


def settle_steps(connection: Connection, *, draft_after_us: int) -> Iterator[None]:
    """Do what can be done, pausing after each bounded step so that the caller can commit and stop.

    Slices are drafted once they are `draft_after_us` older than the latest heartbeat. With zero, so is the
    slice of that heartbeat.
    """
    return _Settler(connection, draft_after_us).steps()


class _Settler:
    def __init__(self, connection: Connection, draft_after_us: int) -> None:
        self._connection = connection
        self._draft_after_us = draft_after_us
        self._running = unclosed_boots(connection)
        self._last_beats_us = [boot.last_beat_us for boot in self._running if boot.last_beat_us is not None]
        self._oldest_open_us = oldest_open_us(connection)
        self._pruned_us = load_watermark(connection, PRUNED)

    def steps(self) -> Iterator[None]:
        for stretch in unsettled_stretches(self._connection):
            holds_us = [self._oldest_open_us.get(name, stretch.end_us) for name in (stretch.backend, None)]
            final_us = floor_to(min(*holds_us, *self._last_beats_us, stretch.end_us), SLICE_US)
            while stretch.start_us < final_us:
                done_us = self._step(stretch.backend, [], stretch.start_us, final_us)
                mark_settled(self._connection, stretch, done_us)
                stretch = stretch._replace(
                    start_us=done_us, drafted_until_us=max(done_us, stretch.drafted_until_us)
                )
                yield
            yield from self._draft(stretch)

    def _draft(self, stretch: Stretch) -> Iterator[None]:
        whole_us = floor_to(max(self._last_beats_us, default=0) - self._draft_after_us, SLICE_US)
        end_us = min(stretch.end_us, whole_us) if self._draft_after_us else stretch.end_us
        done_us = stretch.drafted_until_us
        while done_us < end_us:
            done_us = self._step(stretch.backend, self._open_claims.get(stretch.backend, []), done_us, end_us)
            # The slice of the latest heartbeat has more rent to come, so it stays to be drafted again.
            mark_drafted(self._connection, stretch, max(stretch.drafted_until_us, min(done_us, whole_us)))
            if done_us <= whole_us:
                yield

    def _step(self, backend: str, open_claims: list[Claim], start_us: int, end_us: int) -> int:
        rollup_us = floor_to(start_us, ROLLUP_US)
        if rollup_us < self._pruned_us:
            settle_fused(self._connection, backend, rollup_us)
            return min(end_us, rollup_us + ROLLUP_US)
        if start_us == rollup_us and end_us >= start_us + ROLLUP_US and not open_claims:
            reach_us = min(end_us, start_us + UNUSED_ROLLUPS_A_STEP * ROLLUP_US)
            claimed_us = first_claimed_minute_us(self._connection, backend, start_us, reach_us)
            unused_until_us = floor_to(reach_us if claimed_us is None else claimed_us, ROLLUP_US)
            if unused_until_us > start_us:
                replace_unused_rollups(self._connection, backend, start_us, unused_until_us)
                return unused_until_us
        end_us = min(end_us, rollup_us + ROLLUP_US)
        claims, end_us = load_claims(self._connection, backend, start_us, end_us, CLAIMS_A_STEP)
        return replace_slices(
            self._connection, backend, claims + open_claims, start_us, end_us, SHARES_A_STEP
        )

    @cached_property
    def _open_claims(self) -> dict[str, list[Claim]]:
        open_claims: dict[str, list[Claim]] = {}
        for boot in self._running:
            groups = group_requests(load_cut_short(self._connection, boot))
            numbers = number_accounts(self._connection, groups)
            for backend, claims in claims_by_backend(boot, groups, numbers).items():
                open_claims.setdefault(backend, []).extend(claims)
        return open_claims
