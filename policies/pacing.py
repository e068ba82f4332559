"""Keeping one tenant, or `flex` work, from making everyone else late.

An order of release is not enough: a flood that is let in fills the batch, and every stream in it slows down.
So some requests are paced, and go only to a backend whose streams would keep their speed.

- `flex` work is always paced strictly, so it takes spare capacity and nothing more.
- A tenant with most of a shared pool's open requests is paced loosely, which a fleet at capacity hardly
  feels. It is paced strictly once it has a backlog, or the pool is asked for more than it can do.
- A tenant that has the pool to itself is never paced.
"""

from math import exp, inf

from policies.eligibility import Candidates
from policies.job import Job
from policies.recent import RecentMap
from policies.replica import Replica
from policies.targets import LatencyTargets

_DOMINANT_SHARE = 0.65
_FEWEST_TO_DOMINATE = 4
# Work is priced at a full batch, so a pool misses its targets before its work adds up to all of its time.
_OVERLOADED_SHARE = 0.9
_DEMAND_MEMORY_S = 20.0
_NEIGHBOUR_MEMORY_S = 30.0
# Multiples of the per-token target. A short answer can go slower than it, on its first token's spare time.
_STRICT_PACE = 0.85
_LOOSE_PACE = 1.4
# Waits, in multiples of the first-token target, that show a backlog and a flood.
_BACKLOG_WAIT = 2 / 3
_FLOOD_WAIT = 6
# Above this, prefill is a burst that will pass; a flood of it is held by the clock in `count_prefill`.
_STEADY_PREFILL_SHARE = 0.35
_PACED_FILL = 0.9
# Until some of a tenant's requests have ended, their length is a guess, and it gets less of the batch.
_ENDINGS_TO_KNOW_TENANT = 32
_UNKNOWN_TENANT_FILL = 0.2
_MAX_TENANTS = 100_000
_FLEX_FARE_MARGIN = 1.1  # learned profiles of equal replicas differ a little


class Demand:
    """What tenants ask of one pool, `flex` aside."""

    __slots__ = (
        "_all_open",
        "_endings",
        "_latest_s",
        "_latest_tenant",
        "_open",
        "_other_tenant_s",
        "_work_s",
    )

    def __init__(self) -> None:
        self._open: dict[str, int] = {}  # requests held or running; a tenant with none has no entry
        self._all_open = 0
        self._endings: RecentMap[str, int] = RecentMap(_MAX_TENANTS)
        self._work_s = 0.0  # fading, as of the latest arrival
        self._latest_tenant = ""
        self._latest_s = self._other_tenant_s = -inf

    def opened(self, tenant: str, work_s: float, now_s: float) -> None:
        self._open[tenant] = self._open.get(tenant, 0) + 1
        self._all_open += 1
        self._work_s = self._work_s * exp((self._latest_s - now_s) / _DEMAND_MEMORY_S) + work_s
        if tenant != self._latest_tenant:
            self._latest_tenant, self._other_tenant_s = tenant, self._latest_s
        self._latest_s = now_s

    def closed(self, tenant: str, was_answered: bool) -> None:
        if was_answered and (endings := self._endings.get(tenant, 0)) < _ENDINGS_TO_KNOW_TENANT:
            self._endings.put(tenant, endings + 1)
        self._all_open -= 1
        if self._open[tenant] == 1:
            del self._open[tenant]
        else:
            self._open[tenant] -= 1

    def is_dominant(self, tenant: str, now_s: float) -> bool:
        own = self._open.get(tenant, 0)
        if own < _FEWEST_TO_DOMINATE or own <= _DOMINANT_SHARE * self._all_open:
            return False
        return own < self._all_open or now_s - self._other_tenant_s < _NEIGHBOUR_MEMORY_S

    def knows(self, tenant: str) -> bool:
        return self._endings.get(tenant, 0) >= _ENDINGS_TO_KNOW_TENANT

    def busy_backends(self, now_s: float) -> float:
        """How many backends the work that is arriving would fill."""
        return self._work_s * exp((self._latest_s - now_s) / _DEMAND_MEMORY_S) / _DEMAND_MEMORY_S


def spare_backends(
    job: Job, replicas: Candidates, pool_size: int, demand: Demand, targets: LatencyTargets, now_s: float
) -> Candidates | float:
    """Where a paced request may go now, or else when to ask again."""
    waited = (now_s - job.arrived_s) / targets.first_token_s
    # How far ahead of the clock a backend's prefill may have run.
    credit_s = inf
    if job.tier == "flex":
        credit_s, replicas = 0.0, _cheapest(job, replicas)
    elif waited > _FLOOD_WAIT or demand.busy_backends(now_s) > _OVERLOADED_SHARE * pool_size:
        credit_s = targets.first_token_s
    pace_s = targets.per_token_s * (_STRICT_PACE if waited > _BACKLOG_WAIT or credit_s < inf else _LOOSE_PACE)
    fill = _PACED_FILL if job.tier == "flex" or demand.knows(job.tenant.name) else _UNKNOWN_TENANT_FILL
    spare = [replica for replica in replicas if _keeps_pace(job, replica, pace_s, fill)]
    ready = tuple(
        [each for each in spare if each.paced_until_s - credit_s <= now_s or not each.load.requests]
    )
    return ready or min((replica.paced_until_s - credit_s for replica in spare), default=inf)


def count_prefill(replica: Replica, prefill_s: float, targets: LatencyTargets, now_s: float) -> None:
    """Prefill may have the share of a backend's time that decoding at the strict pace leaves over."""
    load = replica.load
    spare_share = 1 - load.step_s / (_STRICT_PACE * targets.per_token_s)
    until_s = replica.paced_until_s if replica.paced_until_s > now_s else now_s
    until_s += prefill_s / spare_share if spare_share > 0.05 else prefill_s / 0.05
    latest_s = load.prefill_done_s + 2 * targets.first_token_s  # an old burst is not held against it
    replica.paced_until_s = until_s if until_s < latest_s else latest_s


def _keeps_pace(job: Job, replica: Replica, pace_s: float, fill: float) -> bool:
    load, profile, shape = replica.load, replica.tariff.profile, job.shape
    # Other gateways' traffic keeps out `flex` work, but must not shut a tenant out altogether.
    if not (load.sequences if job.tier == "flex" else load.requests):
        return True
    # Contexts grow, but requests also leave: half of what is still to come will be there at once.
    added_tokens = shape.input_tokens + (shape.output_tokens + load.tokens_to_come) / 2
    step_s = load.step_s + profile.per_decode_seq_s * shape.sequences + profile.per_kv_token_s * added_tokens
    limit_s = pace_s * (1 - min(load.prefill_share, _STEADY_PREFILL_SHARE))
    if profile.base_s > pace_s * (1 - _STEADY_PREFILL_SHARE):
        limit_s = 2 * profile.base_s  # the target is out of this hardware's reach, and must not idle it
    return (
        step_s < limit_s
        and load.sequences < fill * load.max_sequences
        and load.kv_tokens + added_tokens < _PACED_FILL * replica.room.kv_limit_tokens
    )


def _cheapest(job: Job, replicas: Candidates) -> Candidates:
    fares = [replica.tariff.fare_nano(job.shape, replica.tariff.work_ns(job.shape)) for replica in replicas]
    dearest_nano = min(fares) * _FLEX_FARE_MARGIN
    return tuple(replica for replica, fare in zip(replicas, fares, strict=True) if fare <= dearest_nano)
