"""A backend's live token prices: what the router would score for more work there now."""

from msgspec import Struct

from policies.job import Job
from policies.profile import Shape
from policies.replica import Replica
from policies.scoring import Quote, Scorer, per_token_quote
from policies.settings import TenantTerms

# Work per token depends on the context, so prices are quoted for one stated request.
REFERENCE_INPUT_TOKENS = 1024
REFERENCE_OUTPUT_TOKENS = 256


class TokenPrice(Struct, frozen=True):
    """Nano-dollars per million tokens, in its two parts."""

    fare_nano: int
    queue_nano: int


def live_token_prices(scorer: Scorer, replica: Replica, now_s: float) -> tuple[TokenPrice, TokenPrice]:
    """The prefill price is the score of the reference prompt; the decode price is what its answer adds."""
    prompt, whole = (
        _quote(scorer, replica, Shape(REFERENCE_INPUT_TOKENS, output_tokens), now_s)
        for output_tokens in (0, REFERENCE_OUTPUT_TOKENS)
    )
    # A long answer has time to make up for a late start, so the answer's part may be nothing.
    answer_queue_nano = max(0.0, whole.queue_price_nano - prompt.queue_price_nano)
    return (
        _per_million(prompt.fare_nano, prompt.queue_price_nano, REFERENCE_INPUT_TOKENS),
        _per_million(whole.fare_nano - prompt.fare_nano, answer_queue_nano, REFERENCE_OUTPUT_TOKENS),
    )


def _quote(scorer: Scorer, replica: Replica, shape: Shape, now_s: float) -> Quote:
    job = Job((), shape, 0, TenantTerms(""), now_s)
    return per_token_quote(job, replica) if replica.tariff.token_prices else scorer.quote(job, replica, now_s)


def _per_million(fare_nano: float, queue_nano: float, tokens: int) -> TokenPrice:
    return TokenPrice(round(fare_nano * 1e6 / tokens), round(queue_nano * 1e6 / tokens))
