"""Arrival times from a clock that ticks too slowly to tell requests apart."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

# Requests that share a time and are further than this from all others came in a burst, not in a tick.
_LONGEST_TICK_S = 10.0
_MINUTE_S = 60.0


def spread_over_ticks(times_s: Sequence[float], from_calendar: bool) -> list[float]:
    """Space the requests of each tick evenly over it. The tick is the shortest gap between two times."""
    sharing = Counter(times_s)
    tick_s = min((later - earlier for earlier, later in pairwise(sorted(sharing))), default=0.0)
    # Spreadsheets drop the seconds of a date.
    if tick_s > _LONGEST_TICK_S and not (from_calendar and tick_s == _MINUTE_S):
        return list(times_s)
    placed = dict.fromkeys(sharing, 0)
    spread_s = []
    for time_s in times_s:
        spread_s.append(time_s + tick_s * placed[time_s] / sharing[time_s])
        placed[time_s] += 1
    return spread_s
