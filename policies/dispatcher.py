"""The one dispatcher. It is told of arrivals, first tokens, endings and scrapes, each with the time."""

from collections.abc import Iterable
from operator import attrgetter
from random import Random

from msgspec import Struct

from policies.classify import RequestClass, classify
from policies.eligibility import PassedOver, eligible, is_permitted
from policies.job import Job
from policies.load import Ticket
from policies.replica import Replica
from policies.scoring import Quote, Scorer
from policies.targets import LatencyTargets
from policies.tariff import Tariff
from policies.token_price import TokenPrice, live_token_prices

RENTED_HAS_ROOM = "rented hardware has room"

_REFRESH_INTERVAL_S = 0.1
_by_score = attrgetter("score_nano")


class Placement(Struct, gc=False):
    """A request's place on a backend. It counts as load until it is passed to `Dispatcher.ended`."""

    replica: Replica
    tariff: Tariff
    ticket: Ticket
    quote: Quote
    runner_up: Quote | None
    in_flight: int
    passed_over: PassedOver


class Pool:
    """The backends that serve one model."""

    def __init__(self, model: str, replicas: list[Replica], targets: LatencyTargets) -> None:
        self.replicas = replicas
        self.scorer = Scorer(replicas, targets)
        rented = [replica for replica in replicas if replica.tariff.token_prices is None]
        self.has_both_billings = 0 < len(rented) < len(replicas)
        self.kinds = tuple(dict.fromkeys(replica.tariff.profile for replica in rented or replicas))
        limits = [replica.context_by_model[model] for replica in replicas]
        known = [limit for limit in limits if limit is not None]
        self.shortest_context_tokens = min(known, default=None)
        self.longest_context_tokens = max(known) if len(known) == len(limits) else None
        self.contexts_differ = len(set(limits)) > 1


class Dispatcher:
    def __init__(self, targets: LatencyTargets, random: Random) -> None:
        self.targets = targets
        self.pools: dict[str, Pool] = {}
        self.has_rented = False
        self.has_unlisted = False  # some backend's models are not known
        self._replicas: list[Replica] = []
        self._random = random
        self._refreshed_s = float("-inf")

    def set_fleet(self, replicas: Iterable[Replica]) -> None:
        """Call again whenever the backends, their models or prices, or the targets change."""
        self._replicas = list(replicas)
        self.has_rented = any(replica.tariff.token_prices is None for replica in self._replicas)
        self.has_unlisted = not all(replica.context_by_model for replica in self._replicas)
        by_model: dict[str, list[Replica]] = {}
        for replica in self._replicas:
            for model in replica.context_by_model:
                by_model.setdefault(model, []).append(replica)
        self.pools = {model: Pool(model, members, self.targets) for model, members in by_model.items()}

    def classify(self, job: Job, pool: Pool) -> RequestClass:
        return classify(job.shape, pool.kinds, self.targets.per_token_s)

    def highest_fare_nano(self, job: Job, pool: Pool) -> int:
        """The most that the job is predicted to cost on a backend that its tenant may use."""
        tariffs = (
            replica.tariff
            for replica in pool.replicas
            if is_permitted(replica, job.pinned_to, job.allow_hosted, self.has_rented)
        )
        return max((tariff.fare_nano(job.shape, tariff.work_ns(job.shape)) for tariff in tariffs), default=0)

    def place(self, job: Job, now_s: float) -> Placement | PassedOver:
        """Choose a backend and count the request on it, or say why each backend cannot take it."""
        pool = self.pools.get(job.model)
        if pool is None:
            return []
        candidates, passed_over = eligible(job, pool.replicas, self.has_rented)
        if not candidates:
            return passed_over
        self._refresh(now_s)
        quote = pool.scorer.quote
        quotes = [quote(job.shape, replica, now_s) for replica in candidates]
        if pool.has_both_billings:
            quotes = _rented_or_overflow(quotes, passed_over)
        quotes.sort(key=_by_score)
        runner_up = None
        if len(quotes) > 1:
            self._break_tie(quotes)
            runner_up = quotes[1]
        replica = quotes[0].replica
        in_flight = replica.load.sequences
        ticket = replica.load.add(job.shape, job.streamed, now_s)
        return Placement(replica, replica.tariff, ticket, quotes[0], runner_up, in_flight, passed_over)

    def first_token(self, placement: Placement, now_s: float) -> None:
        placement.replica.load.first_token(placement.ticket, now_s)

    def ended(self, placement: Placement, now_s: float) -> None:
        placement.replica.load.remove(placement.ticket, now_s)

    def scraped(
        self,
        replica: Replica,
        running: int,
        waiting: int,
        kv_usage: float | None,
        kv_tokens: int | None,
        now_s: float,
    ) -> None:
        replica.load.scraped(running, waiting, kv_usage, kv_tokens, now_s)

    def token_prices(self, replica: Replica, now_s: float) -> tuple[TokenPrice, TokenPrice]:
        """The live prefill and decode prices of a backend."""
        self._refresh(now_s)
        pool = self.pools.get(next(iter(replica.context_by_model), ""))
        return live_token_prices(pool.scorer if pool else Scorer([replica], self.targets), replica, now_s)

    def _refresh(self, now_s: float) -> None:
        if now_s - self._refreshed_s >= _REFRESH_INTERVAL_S:
            self._refreshed_s = now_s
            for replica in self._replicas:
                replica.load.refresh(now_s)

    def _break_tie(self, quotes: list[Quote]) -> None:
        """Ties are random, so that gateways that see the same figures do not all pick one replica."""
        tied = 1
        while tied < len(quotes) and quotes[tied].score_nano == quotes[0].score_nano:
            tied += 1
        if tied > 1:
            winner = int(self._random.random() * tied)
            quotes[0], quotes[winner] = quotes[winner], quotes[0]


def _rented_or_overflow(quotes: list[Quote], passed_over: PassedOver) -> list[Quote]:
    """Rent is paid anyway, so a backend billed per token takes only what rented ones would serve late."""
    rented = [quote for quote in quotes if quote.replica.tariff.token_prices is None]
    hosted = [quote for quote in quotes if quote.replica.tariff.token_prices is not None]
    if not hosted or any(quote.on_time for quote in rented):
        passed_over.extend((quote.replica.name, RENTED_HAS_ROOM) for quote in hosted)
        return rented
    passed_over.extend((quote.replica.name, "would be late") for quote in rented)
    return hosted
