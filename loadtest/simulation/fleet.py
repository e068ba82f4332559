"""The event loop of a simulated fleet.

The dispatcher is shown only what a gateway could know: a prompt's size and blocks, a predicted output,
first tokens of streams, endings with their usage, and scrapes that arrive late.
"""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from math import inf
from random import Random

from backends.simulated import engine as engines
from loadtest.simulation.scenario import Outcome, Run, Scenario, SimulatedBackend
from loadtest.traces.request import BLOCK_TOKENS, TraceRequest
from policies.dispatcher import Dispatcher, Placement, Refusal
from policies.job import Job
from policies.prediction import OutputPredictor, output_kind
from policies.prefix_index import Prefix
from policies.profile import Shape
from policies.replica import Replica, State
from policies.room import Reading
from policies.settings import TenantTerms
from policies.tariff import Tariff

_MODELS = ("simulated",)
_BLOCK_ENDS = range(BLOCK_TOKENS, 2**31, BLOCK_TOKENS)
# vLLM 0.32 took 20 to 70 ms to answer a scrape.
_SCRAPE_DELAY_S = (0.02, 0.07)
_PROGRESS_EVERY_REQUESTS = 500


def simulate(
    scenario: Scenario,
    requests: Sequence[TraceRequest],
    *,
    scored: range | None = None,
    give_up_after_late: int | None = None,
    progress: Callable[[float], None] | None = None,
) -> Run:
    """Run requests, sorted by time, until those in `scored` have ended."""
    return _Simulation(scenario, requests, range(len(requests)) if scored is None else scored).run(
        inf if give_up_after_late is None else give_up_after_late, progress
    )


class _Server:
    def __init__(self, backend: SimulatedBackend, scenario: Scenario, seed: int) -> None:
        per_token_s = scenario.settings.targets.per_token_s
        self.true_tariff = Tariff(backend.hardware, per_token_s, backend.rent_nano_per_hour)
        self.engine = engines.Engine(
            backend.hardware,
            block_tokens=BLOCK_TOKENS,
            padding=engines.Padding() if backend.padded else None,
            jitter=engines.Jitter(backend.jitter, seed) if backend.jitter else None,
        )
        self.replica = Replica(
            backend.name,
            Tariff(backend.prior, per_token_s, backend.rent_nano_per_hour),
            {_MODELS[0]: backend.hardware.kv_tokens},
            state=State.STARTING if backend.joins_at_s else State.READY,
        )

    def reading(self) -> Reading:
        running, waiting, kv_usage, prompted, cached, generated, _ = self.engine.stats()
        return Reading(
            running, waiting, kv_usage, self.engine.profile.kv_tokens, prompted, cached, generated, True
        )


class _Simulation:
    def __init__(self, scenario: Scenario, requests: Sequence[TraceRequest], scored: range) -> None:
        self._scenario = scenario
        self._requests = requests
        self._scored = scored
        self._random = Random(scenario.seed)
        self._servers = [
            _Server(each, scenario, scenario.seed + n) for n, each in enumerate(scenario.backends)
        ]
        self._server_of = {server.replica: server for server in self._servers}
        self._dispatcher = Dispatcher(scenario.settings, Random(scenario.seed))
        self._dispatcher.set_fleet(self._server_of)
        self._outputs = OutputPredictor()
        self._terms = dict(scenario.tenants)
        self._longest_tokens = max(each.hardware.kv_tokens for each in scenario.backends)
        self._outcomes: list[Outcome] = []
        self._unfinished = len(scored)
        self._late = 0
        self._timers: list[tuple[float, int, Callable[[float], None]]] = []
        self._timers_set = 0
        self._scrapes_resume_s = -inf
        self._start_s = requests[0].time_s if requests else 0.0
        for server, backend in zip(self._servers, scenario.backends, strict=True):
            self._plan(server, backend)

    def run(self, give_up_after_late: float, progress: Callable[[float], None] | None) -> Run:
        dispatcher, requests, timers = self._dispatcher, self._requests, self._timers
        all_engines = [server.engine for server in self._servers]
        arrived, now_s = 0, self._start_s
        while self._unfinished and self._late <= give_up_after_late:
            arrival_s = requests[arrived].time_s if arrived < len(requests) else inf
            now_s, due = min(arrival_s, timers[0][0], dispatcher.wake_s), None
            for engine in all_engines:
                if engine.next_event_s <= now_s:
                    now_s, due = engine.next_event_s, engine
            if due is not None:
                events = due.advance(now_s)
                if not events:
                    continue
                for event in events:
                    self._hear(event, now_s)
            elif now_s == arrival_s:
                self._arrive(arrived, now_s)
                arrived += 1
                if progress is not None and not arrived % _PROGRESS_EVERY_REQUESTS:
                    progress(min(arrived / self._scored.stop, 1.0))
            elif now_s == timers[0][0]:
                self._skip_idle_time(arrival_s, now_s)
                heappop(timers)[2](now_s)
            if dispatcher.wake_s != inf:
                for job, found in dispatcher.release(now_s):
                    self._start(job, found, now_s)
        learned = {server.replica.name: server.replica.tariff.profile for server in self._servers}
        return Run(self._outcomes, now_s, learned, abandoned=bool(self._unfinished))

    def _arrive(self, index: int, now_s: float) -> None:
        request = self._requests[index]
        outcome = Outcome(request)
        is_scored = index in self._scored
        if is_scored:
            self._outcomes.append(outcome)
        input_tokens, hashes = (
            request.input_tokens,
            request.block_hashes[: request.input_tokens // BLOCK_TOKENS],
        )
        terms = self._terms.get(request.tenant) or self._terms.setdefault(
            request.tenant, TenantTerms(request.tenant)
        )
        kind = output_kind(request.tenant, _MODELS[0], input_tokens, None)
        predicted_tokens = self._outputs.predict(kind, hashes[0] if hashes else 0, 0, None)
        job = Job(
            _MODELS,
            Shape(input_tokens, predicted_tokens),
            input_tokens + predicted_tokens,
            terms,
            now_s,
            terms.tier,
            request.streamed,
            Prefix(hashes, _BLOCK_ENDS) if hashes else None,
            owner=(outcome, is_scored, kind),
        )
        outcome.request_class = self._dispatcher.classify(job)
        if input_tokens >= self._longest_tokens:
            self._end(outcome, is_scored)
        elif (found := self._dispatcher.submit(job, now_s)) is not None:
            self._start(job, found, now_s)

    def _start(self, job: Job, found: Placement | Refusal, now_s: float) -> None:
        outcome, is_scored, _ = job.owner
        outcome.held_s = now_s - job.arrived_s
        if isinstance(found, Refusal):
            self._end(outcome, is_scored)
            return
        request, engine = outcome.request, self._server_of[found.replica].engine
        room_tokens = engine.profile.kv_tokens - request.input_tokens
        if room_tokens <= 0:
            self._dispatcher.ended(found, now_s, never_ran=True)
            self._end(outcome, is_scored)
            return
        # As in vLLM, an answer is cut where the context ends.
        output_tokens = min(request.output_tokens, room_tokens)
        engine.submit(
            now_s, engines.Sequence(request.input_tokens, output_tokens, request.block_hashes, found)
        )

    def _hear(self, event: engines.Event, now_s: float) -> None:
        sequence = event.sequence
        placement: Placement = sequence.tag
        job = placement.job
        if event.kind == "first-token":
            if job.streamed:
                self._dispatcher.first_token(placement, now_s)
            return
        used = Shape(sequence.prompt_tokens, sequence.output_tokens, sequence.cached_tokens)
        self._dispatcher.ended(placement, now_s, used, cached_is_reported=True)
        outcome, is_scored, kind = job.owner
        self._outputs.observe(kind, job.prefix.hashes[0] if job.prefix else 0, used.output_tokens)
        if is_scored:
            self._score(
                outcome, placement, used, sequence.first_token_s - job.arrived_s, now_s - job.arrived_s
            )
        self._end(outcome, is_scored)

    def _score(
        self, outcome: Outcome, placement: Placement, used: Shape, first_s: float, last_s: float
    ) -> None:
        targets = placement.job.tenant.targets or self._scenario.settings.targets
        outcome.backend, outcome.cached_tokens = placement.replica.name, used.cached_tokens
        outcome.first_token_s, outcome.last_token_s = first_s, last_s
        outcome.on_time = first_s <= targets.first_token_allowance_s(used.input_tokens) and (
            last_s <= targets.last_token_allowance_s(used.input_tokens, used.output_tokens)
        )
        tariff, true_tariff = placement.tariff, self._server_of[placement.replica].true_tariff
        outcome.fare_nano = tariff.fare_nano(used, tariff.work_ns(used))
        outcome.true_fare_nano = true_tariff.fare_nano(used, true_tariff.work_ns(used))

    def _end(self, outcome: Outcome, is_scored: bool) -> None:
        if is_scored:
            self._unfinished -= 1
            self._late += not outcome.on_time

    def _at(self, time_s: float, action: Callable[[float], None]) -> None:
        self._timers_set += 1
        heappush(self._timers, (time_s, self._timers_set, action))

    def _skip_idle_time(self, arrival_s: float, now_s: float) -> None:
        """Scrapes of an idle fleet say nothing, and a trace may have days of that."""
        is_idle = self._dispatcher.wake_s == inf and all(s.engine.next_event_s == inf for s in self._servers)
        self._scrapes_resume_s = arrival_s - 1.0 if is_idle and arrival_s - now_s > 10.0 else -inf

    def _plan(self, server: _Server, backend: SimulatedBackend) -> None:
        interval_s, dispatcher = self._scenario.scrape_interval_s, self._dispatcher

        def scrape(now_s: float) -> None:
            server.engine.advance(now_s)
            reading = server.reading()

            def deliver(now_s: float) -> None:
                dispatcher.scraped(server.replica, reading, now_s)
                self._at(max(now_s + interval_s, self._scrapes_resume_s), scrape)

            self._at(now_s + self._random.uniform(*_SCRAPE_DELAY_S), deliver)

        self._at(max(self._start_s, backend.joins_at_s) + self._random.uniform(0, interval_s), scrape)
        if backend.joins_at_s:
            self._at(backend.joins_at_s, lambda _: dispatcher.set_state(server.replica, State.READY))
        for time_s, speed in backend.speed_changes:
            self._at(time_s, lambda now_s, speed=speed: server.engine.set_speed(now_s, speed))  # type: ignore[misc]
