"""Which of a model's backends may take a request.

Hard rules exclude a backend. Soft rules exclude it only while another remains, because a backend's own
answer (or its own clear refusal) is better than none.
"""

from collections.abc import Callable, Sequence
from math import inf

from policies.job import Job
from policies.replica import Replica, State

PINNED_ELSEWHERE = "tenant is pinned elsewhere"
HOSTED_NOT_ALLOWED = "tenant lacks allow_hosted"
ALREADY_TRIED = "already tried"
CONTEXT_TOO_SHORT = "context too short"

PassedOver = list[tuple[str, str]]  # (backend, reason)


def is_permitted(
    replica: Replica, pinned_to: frozenset[str] | None, allow_hosted: bool, fleet_has_rented: bool
) -> bool:
    """Whether a tenant may ever use this backend."""
    return _forbidden_because(replica, pinned_to, allow_hosted or not fleet_has_rented) is None


def eligible(
    job: Job, replicas: Sequence[Replica], fleet_has_rented: bool
) -> tuple[list[Replica], PassedOver]:
    hosted_allowed = job.allow_hosted or not fleet_has_rented
    kept: list[Replica] = []
    passed_over: PassedOver = []
    all_suit = not job.features
    for replica in replicas:
        reason = _forbidden_because(replica, job.pinned_to, hosted_allowed)
        if replica.state is not State.READY:
            all_suit = False
            if replica.state is not State.FAILING:
                reason = reason or replica.state.value
        if reason is None and replica.name not in job.tried:
            kept.append(replica)
            if (replica.context_by_model[job.model] or inf) < job.context_tokens:
                all_suit = False
        else:
            passed_over.append((replica.name, reason or ALREADY_TRIED))
    if all_suit or len(kept) < 2:
        return kept, passed_over

    def context_tokens(replica: Replica) -> float:
        return replica.context_by_model[job.model] or inf

    def lacks(replica: Replica) -> str | None:
        missing = job.features & replica.unsupported
        return f"cannot do {', '.join(sorted(missing))}" if missing else None

    kept = _prefer(kept, passed_over, lambda r: r.state.value if r.state is State.FAILING else None)
    needed_tokens = min(job.context_tokens, max(map(context_tokens, kept)))
    kept = _prefer(
        kept, passed_over, lambda r: CONTEXT_TOO_SHORT if context_tokens(r) < needed_tokens else None
    )
    return _prefer(kept, passed_over, lacks), passed_over


def _forbidden_because(
    replica: Replica, pinned_to: frozenset[str] | None, hosted_allowed: bool
) -> str | None:
    if pinned_to is not None and replica.name not in pinned_to:
        return PINNED_ELSEWHERE
    if not hosted_allowed and replica.tariff.token_prices is not None:
        return HOSTED_NOT_ALLOWED
    return None


def _prefer(
    replicas: list[Replica], passed_over: PassedOver, objection: Callable[[Replica], str | None]
) -> list[Replica]:
    reasons = [objection(replica) for replica in replicas]
    if all(reasons):
        return replicas
    passed_over.extend((r.name, reason) for r, reason in zip(replicas, reasons, strict=True) if reason)
    return [replica for replica, reason in zip(replicas, reasons, strict=True) if not reason]
