"""The one dispatcher, for the live gateway and the simulator alike.

It is told of arrivals, first tokens, endings and scrapes, each with the time, and owns the in-flight counts
and the queue. While `wake_s` is finite, requests are held: call `release` after each of those events, and
at `wake_s` at the latest. What other gateways do reaches it through `peers`.
"""

from collections import Counter
from collections.abc import Container, Hashable, Iterable
from math import inf
from random import Random
from typing import Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from policies.chooser import Chooser, Wait
from policies.classify import RequestClass, classify
from policies.demand import Demand, demands_by_model
from policies.eligibility import Candidates, PassedOver, eligible, is_permitted
from policies.hold_queue import HoldQueue
from policies.job import Job
from policies.load import Ticket
from policies.pacing import count_prefill
from policies.peers import Peers
from policies.peers.turns import Waiting
from policies.pool import Pool
from policies.profile import Shape
from policies.recent import RecentMap
from policies.replica import Replica, State
from policies.room import Reading
from policies.scoring import Quote, Scorer
from policies.settings import RoutingSettings
from policies.tariff import Tariff
from policies.token_price import TokenPrice, live_token_prices

_REFRESH_INTERVAL_S = 0.5
_PRICES_INTERVAL_S = 0.02  # so that a page of every backend's prices refreshes them all once
_KINDS_INTERVAL_S = 5.0
_RESCORE_INTERVAL_S = 0.25  # a held request is looked at this often even if nothing happens
_MAX_WAITING_HEADS = 4  # of lanes for the same backends, to score in one release
_MAX_WORK_GUESSES = 8
_OUTRUN_FACTOR = 5
_MAX_POOLS = 4096


class Placement(Struct, gc=False):
    """A request's place on a backend. It counts as load until it is passed to `Dispatcher.ended`."""

    job: Job
    replica: Replica
    model: str
    tariff: Tariff
    ticket: Ticket
    quote: Quote
    runner_up: Quote | None
    in_flight: int
    passed_over: PassedOver
    paced_s: float  # how far it moved the backend's clock for paced work


class Refusal(Struct):
    cause: Literal["no_backend", "queue_full", "queue_timeout"]
    passed_over: PassedOver = []  # why each backend cannot take it


class Watcher(Protocol):
    """Follows the fleet and its traffic, to scale it."""

    @property
    def models(self) -> Iterable[str]:
        """Those that rented hardware is meant to serve, even while there is none."""

    def arrived(self, job: Job, now_s: float) -> None: ...

    def answered(self, placement: Placement, used: Shape, is_timed: bool, now_s: float) -> None: ...

    def turned_down(self, job: Job) -> None: ...


class Dispatcher:
    def __init__(self, settings: RoutingSettings, random: Random) -> None:
        self.models: dict[str, None] = {}
        self.has_rented = False
        self.queue = HoldQueue()
        self.wake_s = inf
        self.watcher: Watcher | None = None
        self.replicas: list[Replica] = []
        self.peers = Peers(self.queue, lambda: self.settings)
        self._chooser = Chooser(settings, random, self.peers.turns)
        self._pools: RecentMap[tuple[str, ...], Pool] = RecentMap(_MAX_POOLS)
        self._demands: dict[str, Demand] = {}  # by model; models that share a backend share one
        self._opened: dict[Job, tuple[Demand, float, float]] = {}  # held or running: with its work, and when
        self._random = random
        self._refreshed_s = self._kinds_updated_s = -inf

    @property
    def settings(self) -> RoutingSettings:
        return self._chooser.settings

    def set_fleet(self, replicas: Iterable[Replica], settings: RoutingSettings | None = None) -> None:
        """Call again whenever the backends, their models or prices, or the settings change."""
        self._chooser.settings = settings or self.settings
        before, self.replicas = set(self.replicas), list(replicas)
        self.models = {model: None for replica in self.replicas for model in replica.context_by_model}
        self.has_rented = any(replica.tariff.token_prices is None for replica in self.replicas)
        if self.watcher is not None:
            self.models |= dict.fromkeys(self.watcher.models)
            self.has_rented = True  # an empty pool is no leave to send every tenant to a hosted API
        self._pools.clear()
        self._demands = demands_by_model(self.replicas, self._demands, self.settings.targets)
        self.peers.set_fleet(self.replicas, self._demands)
        self._chooser.ramps.replicas = [
            replica for replica in self.replicas if replica.ramp_began_s is not None
        ]
        for replica in self.replicas:
            if replica not in before and replica.state is State.READY:
                self._ramp_up(replica)

    def set_state(self, replica: Replica, state: State) -> None:
        was_down = replica.state in (State.STARTING, State.UNHEALTHY)
        replica.state = state
        self._pools.clear()
        if was_down and state is State.READY:
            self._ramp_up(replica)

    def set_drained(self, replica: Replica, is_drained: bool) -> None:
        replica.is_drained = is_drained
        self._pools.clear()

    def set_released(self, replica: Replica, is_released: bool) -> None:
        replica.is_released = is_released
        self._pools.clear()

    def pool(self, models: tuple[str, ...]) -> Pool:
        """Empty if no backend serves any of the models."""
        pool = self._pools.get(models)
        if pool is None:
            self._pools.put(
                models, pool := Pool(models, self.replicas, self.settings.targets, self._random.random)
            )
        return pool

    def classify(self, job: Job) -> RequestClass:
        return classify(job.shape, self.pool(job.models).kinds, self.settings.targets.per_token_s)

    def highest_fare_nano(self, job: Job) -> int:
        """The most that the job is predicted to cost on a backend that its tenant may use."""
        pool, shape, tenant = self.pool(job.models), job.shape, job.tenant
        replicas: Iterable[Replica] = pool.dearest
        if pool.has_hosted or tenant.pinned_to is not None:
            replicas = [each for each in pool.replicas if is_permitted(each, tenant, self.has_rented)]
        highest_nano = 0
        for replica in replicas:
            if (fare_nano := replica.tariff.fare_nano(shape, replica.tariff.work_ns(shape))) > highest_nano:
                highest_nano = fare_nano
        return highest_nano

    def submit(self, job: Job, now_s: float) -> Placement | Refusal | None:
        """None means that the job is held. It comes back from `release`, unless it is withdrawn."""
        if self.watcher is not None and not job.tried:
            self.watcher.arrived(job, now_s)
        pool = self.pool(job.models)
        candidates, passed_over = eligible(job, pool, self.has_rented, now_s)
        if not candidates:
            return Refusal("no_backend", passed_over)
        demand = self._demands[pool.model_of[candidates[0]]]
        found = (
            None if self.queue.lane_of else self._offer(job, pool, demand, candidates, passed_over, (), now_s)
        )
        if isinstance(found, Placement):
            work_s = found.quote.work_s
        else:
            found, self.wake_s = None, now_s
            work_s = (
                min(replica.tariff.work_ns(job.shape) for replica in candidates[:_MAX_WORK_GUESSES]) / 1e9
            )
            self.queue.push(job, (job.models, candidates), self.settings)
        self._opened[job] = demand, work_s, now_s
        if job.tier != "flex":
            targets = job.tenant.targets or self.settings.targets
            demand.opened(job.tenant.name, targets, work_s, now_s)
            demand.expect_answer(job.tenant.name, job.shape.output_tokens / job.shape.sequences, now_s)
            if found is not None:
                demand.placed(job.tenant.name, found.quote.work_s, now_s)
            if self.peers.outbox is not None:
                self.peers.outbox.asked(demand, job, targets, work_s)
        return found

    def withdraw(self, job: Job, now_s: float = 0.0) -> None:
        if job in self.queue.lane_of:
            self._drop(job)

    def release(self, now_s: float) -> list[tuple[Job, Placement | Refusal]]:
        """The held jobs that now have a place, or never will."""
        queue, settings = self.queue, self.settings
        done: list[tuple[Job, Placement | Refusal]] = []
        wake_s = now_s + _RESCORE_INTERVAL_S
        reserved: set[Replica] = set()
        waiting_heads: Counter[Hashable] = Counter()
        waiting: list[Waiting] = []
        for lane in queue.lanes_in_turn(settings, now_s):
            if waiting_heads[lane.backends] >= _MAX_WAITING_HEADS:
                continue
            job = lane.head
            pool = self.pool(job.models)
            candidates, passed_over = eligible(job, pool, self.has_rented, now_s)
            if not candidates:
                done.append((self._drop(job), Refusal("no_backend", passed_over)))
                continue
            demand = self._opened[job][0]
            found = self._offer(job, pool, demand, candidates, passed_over, reserved, now_s)
            if isinstance(found, Placement):
                queue.remove(job)
                if job.tier != "flex":
                    demand.placed(job.tenant.name, found.quote.work_s, now_s)
                done.append((job, found))
                continue
            if now_s < found.until_s < wake_s:
                wake_s = found.until_s
            waiting.append((job, found.quote, found.is_paced, found.is_yielding))
            if found.quote is not None and not found.is_paced:
                reserved.add(found.quote.replica)
                waiting_heads[lane.backends] += 1
        if self.peers.outbox is not None:
            self.peers.turns.set_waiting(waiting)
        while now_s - queue.oldest_arrival_s() > settings.max_wait_s:
            done.append((self._drop(next(iter(queue.lane_of))), Refusal("queue_timeout")))
        while len(queue.lane_of) > settings.max_held_requests:
            done.append((self._drop(queue.to_shed()), Refusal("queue_full")))
        # A hair later, so that rounding cannot leave the backend not quite open.
        self.wake_s = wake_s + 1e-6 if queue.lane_of else inf
        return done

    def first_token(self, placement: Placement, now_s: float) -> None:
        placement.replica.load.first_token(placement.ticket, now_s)
        placement.replica.count_first_tokens(placement.ticket.shape.sequences)
        if self.peers.outbox is not None:
            self.peers.outbox.first_token(placement.replica, placement.ticket, now_s)

    def ended(
        self,
        placement: Placement,
        now_s: float,
        used: Shape | None = None,
        *,
        cached_is_reported: bool = False,
        is_timed: bool = True,
        never_ran: bool = False,
    ) -> None:
        """`used` is what the backend reported for a whole answer; None for any other ending.

        `is_timed` is false if the time was not all the backend's, as when the caller read slowly.
        `never_ran` says that the backend turned it down or was not reached, so its work is taken back.
        """
        replica, ticket, outbox = placement.replica, placement.ticket, self.peers.outbox
        self._close(placement.job, True, used is not None, never_ran)
        replica.load.remove(ticket, used is not None, never_ran, now_s)
        if outbox is not None:
            self.peers.turns.ended(replica, ticket)
            outbox.ended(replica, ticket, used is not None, never_ran, now_s)
        if never_ran:
            replica.paced_until_s -= placement.paced_s
            if self.watcher is not None and replica.state is State.READY:  # or the fault was the backend's
                self.watcher.turned_down(placement.job)
        if replica.tariff.token_prices is not None:
            return
        prefix = placement.job.prefix
        if never_ran or (used is None and not ticket.decoding):
            replica.cache.drop(prefix)
            return
        if used is not None and not cached_is_reported:
            used = replace(used, cached_tokens=min(ticket.shape.cached_tokens, used.input_tokens))
        shape = used or ticket.shape
        new_tokens = shape.input_tokens - shape.cached_tokens + shape.output_tokens
        replica.cache.release(prefix, new_tokens, replica.tariff.profile.kv_tokens)
        if outbox is not None:
            is_unchecked = used is not None and not cached_is_reported
            outbox.released(replica, prefix, new_tokens, placement.quote.matched_tokens * is_unchecked)
        if used is None:
            return
        if self.watcher is not None:
            self.watcher.answered(placement, used, is_timed, now_s)
        if matched_tokens := placement.quote.matched_tokens:
            replica.check_cache(matched_tokens, used.cached_tokens if cached_is_reported else None)
        predicted_s = ticket.prefill_s + used.output_tokens / used.sequences * replica.tariff.profile.base_s
        replica.outruns_profile = now_s - ticket.sent_s < predicted_s / _OUTRUN_FACTOR
        if is_timed and self.settings.learn:
            shown = replica.learn_from_request(ticket, used, now_s)
            if outbox is not None:
                outbox.timed(replica, shown, now_s - ticket.sent_s)

    def scraped(self, replica: Replica, reading: Reading, now_s: float) -> None:
        replica.scraped(reading, self.settings.learn, now_s)

    def token_prices(self, replica: Replica, now_s: float) -> tuple[TokenPrice, TokenPrice]:
        """The live prefill and decode prices of a backend."""
        if now_s - self._refreshed_s > _PRICES_INTERVAL_S:
            self._refresh(now_s)
        pool = self.pool(tuple(replica.context_by_model)[:1])
        scorer = (
            pool.scorer if pool.replicas else Scorer([replica], self.settings.targets, self._random.random)
        )
        return live_token_prices(scorer, replica, now_s)

    def _offer(
        self,
        job: Job,
        pool: Pool,
        demand: Demand,
        candidates: Candidates,
        passed_over: PassedOver,
        reserved: Container[Replica],
        now_s: float,
    ) -> Placement | Wait:
        if now_s - self._refreshed_s >= _REFRESH_INTERVAL_S:
            self._refresh(now_s)
        choice = self._chooser.choose(job, pool, demand, candidates, passed_over, reserved, now_s)
        if isinstance(choice, Wait):
            return choice
        quote, runner_up = choice
        replica, shape = quote.replica, job.shape
        if quote.cached_tokens:
            shape = replace(shape, cached_tokens=quote.cached_tokens)
        in_flight = replica.load.sequences
        ticket = replica.load.add(shape, job.streamed, now_s)
        if job.prefix is not None and replica.tariff.token_prices is None:
            replica.cache.hold(job.prefix)
        paced_s = count_prefill(replica, ticket.prefill_s, demand.tightest, now_s)
        replica.placed_s = now_s
        if replica.ramp_began_s == inf:
            replica.ramp_began_s = now_s
        pool.placements += 1
        weighted_nano = (quote.fare_nano + 1) / job.tenant.weight  # free hardware is still shared, by count
        self.queue.charge(job.tenant.name, weighted_nano)
        if (outbox := self.peers.outbox) is not None:
            self.peers.turns.placed(replica, ticket)
            outbox.placed(replica, ticket, job.prefix)
            news = outbox.tenant(demand, job.tenant.name)
            news.charged_nano += weighted_nano
            news.served_s += 0.0 if job.tier == "flex" else quote.work_s
        model = pool.model_of[replica]
        return Placement(
            job, replica, model, replica.tariff, ticket, quote, runner_up, in_flight, passed_over, paced_s
        )

    def _drop(self, job: Job) -> Job:
        self.queue.remove(job)
        self._close(job, was_running=False, was_answered=False, never_ran=False)
        return job

    def _close(self, job: Job, was_running: bool, was_answered: bool, never_ran: bool) -> None:
        demand, work_s, opened_s = self._opened.pop(job)
        if job.tier != "flex":
            demand.closed(job.tenant.name, was_running, was_answered)
            if never_ran:
                demand.refund(work_s, opened_s)
            if self.peers.outbox is not None:
                news = self.peers.outbox.tenant(demand, job.tenant.name)
                news.answered += was_answered
                news.asked_s -= work_s * never_ran

    def _ramp_up(self, replica: Replica) -> None:
        """Its caches are cold and it may still be compiling. At the gateway's own start, nothing ramps."""
        replica.cache.forget()
        if any(other.placed_s > -inf for other in self.replicas if other is not replica):
            self._chooser.ramps.begin(replica)

    def _refresh(self, now_s: float) -> None:
        self._refreshed_s = now_s
        self.peers.expire(now_s)
        self._chooser.ramps.end_those_due(now_s)
        for replica in self.replicas:
            replica.room.expire(now_s)
            replica.load.advance(now_s)
            replica.load.total()
        if now_s - self._kinds_updated_s >= _KINDS_INTERVAL_S:
            self._kinds_updated_s = now_s
            for pool in self._pools.values():
                pool.update_kinds()
