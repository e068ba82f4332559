"""Keeping a live request's lease, and growing its hold when its answer outruns the prediction."""

from gateway.relay.exchange import Exchange
from gateway.relay.metering import output_so_far
from gateway.tenants.admission import Admission

# Ahead of the answer, so that a hold is priced again only a few times.
_GROWTH = 2


def renew_lease(exchange: Exchange, admission: Admission, now_s: float) -> None:
    lease, attempt, placement = exchange.lease, exchange.attempt, exchange.placement
    if lease is None:
        return
    output_tokens = lease.output_tokens
    if (
        lease.held_nano is not None
        and attempt is not None
        and placement is not None
        and attempt.ending is None
    ):
        seen_tokens = output_so_far(attempt, placement, now_s)
        if seen_tokens > output_tokens:
            output_tokens, request = _GROWTH * seen_tokens, attempt.request
            for most_tokens in (
                request.limit_tokens,
                placement.replica.context_by_model.get(placement.model),
            ):
                if most_tokens is not None:
                    output_tokens = min(output_tokens, most_tokens * request.sequences)
    admission.renew(lease, output_tokens)
