"""When a backend was paid for, and at what rate: a pure function of the gateways' heartbeats.

- A backend is rented while any gateway lists it. Overlapping gateways count it once; where they disagree
  the highest rate holds, and it is available if any of them says so.
- A gap is a time when no gateway was running. It is rented, as `unobserved` and at the rate before it, for
  a backend that was listed both when the gap began and when it ended.
- Time during which gateways ran and none listed the backend is not rented.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from gateway.ledger.accounts import IDLE, UNAVAILABLE, UNOBSERVED
from policies.money import divide_rounded

US_PER_HOUR = 3_600_000_000


class RentPeriod(NamedTuple):
    """A run of one gateway's heartbeats that list a backend at one rate and in one state."""

    start_us: int
    end_us: int
    rent_nano_per_hour: int
    available: bool
    still_listed: bool  # by that gateway's latest heartbeat


class RentSpan(NamedTuple):
    start_us: int
    end_us: int
    rent_nano_per_hour: int
    unused_account: int  # the overhead line for what no attempt uses

    def within(self, start_us: int, end_us: int) -> "RentSpan":
        start_us = max(start_us, self.start_us)
        return RentSpan(start_us, max(start_us, min(end_us, self.end_us)), *self[2:])

    @property
    def rent_nano(self) -> int:
        """The step in a rounded running total, so the parts of a span add up to it however it is cut."""
        rate = self.rent_nano_per_hour
        return divide_rounded(rate * self.end_us, US_PER_HOUR) - divide_rounded(
            rate * self.start_us, US_PER_HOUR
        )


def rent_spans(periods: Sequence[RentPeriod], lifetimes: Iterable[tuple[int, int]]) -> list[RentSpan]:
    """One backend's rent, in order and without overlaps. A lifetime is a gateway's first and last beat."""
    spans: list[RentSpan] = []
    for span in sorted([*_observed(periods), *_unobserved(periods, lifetimes)]):
        # Joined, so that the result does not show where one process took over from another.
        if spans and spans[-1].end_us == span.start_us and spans[-1][2:] == span[2:]:
            spans[-1] = spans[-1]._replace(end_us=span.end_us)
        else:
            spans.append(span)
    return spans


def _observed(periods: Sequence[RentPeriod]) -> Iterator[RentSpan]:
    waiting = sorted(periods, reverse=True)
    active: list[RentPeriod] = []
    for start_us, end_us in pairwise(sorted({time for period in periods for time in period[:2]})):
        while waiting and waiting[-1].start_us <= start_us:
            active.append(waiting.pop())
        active = [period for period in active if period.end_us > start_us]
        if active:
            line = IDLE if any(period.available for period in active) else UNAVAILABLE
            yield RentSpan(start_us, end_us, max(period.rent_nano_per_hour for period in active), line)


def _unobserved(periods: Sequence[RentPeriod], lifetimes: Iterable[tuple[int, int]]) -> Iterator[RentSpan]:
    starts = {period.start_us for period in periods}
    last_rates: dict[int, int] = {}
    for period in periods:
        if period.still_listed:
            last_rates[period.end_us] = max(period.rent_nano_per_hour, last_rates.get(period.end_us, 0))
    observed_until_us: int | None = None
    for first_us, last_us in sorted(lifetimes):
        if observed_until_us is None:
            observed_until_us = last_us
            continue
        if first_us > observed_until_us and first_us in starts and observed_until_us in last_rates:
            yield RentSpan(observed_until_us, first_us, last_rates[observed_until_us], UNOBSERVED)
        observed_until_us = max(observed_until_us, last_us)
