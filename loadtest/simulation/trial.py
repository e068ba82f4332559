"""One run of a trace at one speed: played once, or in a loop to see whether the fleet keeps up."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from operator import attrgetter

from loadtest.simulation.fleet import simulate
from loadtest.simulation.scenario import Run, Scenario
from loadtest.traces import TraceRequest, at_speed, looped, period_s, rate_per_s

Progress = Callable[[float], None]  # hears the fraction done

ON_TIME_PERCENT = 95

_WARM_UP_S = 120.0
_SCORED_S = 300.0
_FOLLOW_ON_S = 60.0  # or the last scored requests would finish on an emptying fleet
_MAX_ADDED_REQUESTS = 20_000  # in each of those three parts, which bounds a run's time at any rate


@dataclass(frozen=True)
class Trial:
    scenario: Scenario
    speed: float
    requests_per_s: float
    run: Run
    # The scored period, over which rent is counted.
    start_s: float
    end_s: float

    @property
    def holds(self) -> bool:
        late = sum(not outcome.on_time for outcome in self.run.outcomes)
        return not self.run.abandoned and late <= _most_late(len(self.run.outcomes))


def run_once(
    scenario: Scenario, requests: Sequence[TraceRequest], speed: float = 1.0, progress: Progress | None = None
) -> Trial:
    """From an idle fleet. The period runs from the first arrival to the last ending."""
    arrivals = at_speed(requests, speed)
    run = simulate(scenario, arrivals, progress=progress)
    if progress is not None:
        progress(1.0)
    end_s = max(run.end_s, arrivals[-1].time_s)
    return Trial(scenario, speed, speed * rate_per_s(requests), run, arrivals[0].time_s, end_s)


def run_looped(
    scenario: Scenario,
    requests: Sequence[TraceRequest],
    speed: float,
    progress: Progress | None = None,
    *,
    give_up: bool = False,
) -> Trial:
    """Score whole passes in the midst of a loop. With `give_up`, stop once the trial cannot hold."""
    pass_s = period_s(requests) / speed
    passes = max(1, min(ceil(_SCORED_S / pass_s), _MAX_ADDED_REQUESTS // len(requests)))
    scored = passes * len(requests)
    warm_up = min(-_position_at(requests, -_WARM_UP_S * speed), _MAX_ADDED_REQUESTS)
    follow_on = min(_position_at(requests, _FOLLOW_ON_S * speed), _MAX_ADDED_REQUESTS)
    arrivals = looped(requests, range(-warm_up, scored + follow_on), speed)
    run = simulate(
        scenario,
        arrivals,
        scored=range(warm_up, warm_up + scored),
        give_up_after_late=_most_late(scored) if give_up else None,
        progress=progress,
    )
    start_s = arrivals[warm_up].time_s
    return Trial(scenario, speed, speed * rate_per_s(requests), run, start_s, start_s + passes * pass_s)


def _most_late(requests: int) -> int:
    return requests * (100 - ON_TIME_PERCENT) // 100


def _position_at(requests: Sequence[TraceRequest], offset_s: float) -> int:
    """Of the first request of the endless loop that comes at least this long after position 0."""
    passes, rest_s = divmod(offset_s, period_s(requests))
    index = bisect_left(requests, requests[0].time_s + rest_s, key=attrgetter("time_s"))
    return int(passes) * len(requests) + index
