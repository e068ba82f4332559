"""What it would cost, in dollars, to send a request to a backend now.

For a request of o output tokens a sequence, on a backend with n sequences, a prefill backlog W and a share u
of its time going to prefill:

    first = W + wait for room + prefill + (chunks + 1) · step
    last  = first + o · (step + its own terms) / (1 - u)
    D     = last / its allowance + n · prefill / stall horizon
    score = fare + lateness price · (D⁴ - D⁴ on the same backend when idle)

D is the share of its own time that the request would use, plus the stall that it causes others. An idle
backend that can meet the target has no queue price, so with room everywhere the lowest fare wins.
"""

from collections.abc import Collection

from msgspec import Struct

from policies.money import NANO_PER_USD
from policies.profile import Shape
from policies.replica import Replica
from policies.targets import LatencyTargets

# A stall is weighed against the time allowed to an answer of this length.
_STALLED_ANSWER_TOKENS = 750
# A fleet with no price still has to balance its load.
_FREE_FLEET_NANO_PER_HOUR = NANO_PER_USD


class Quote(Struct, gc=False):
    replica: Replica
    work_s: float
    fare_nano: float
    queue_price_nano: float
    score_nano: float
    first_token_s: float
    on_time: bool


class Scorer:
    """Scores for the backends of one model. Its two constants come from their rent and the targets."""

    def __init__(self, replicas: Collection[Replica], targets: LatencyTargets) -> None:
        self._targets = targets
        rents = [r.tariff.rent_nano_per_hour for r in replicas if r.tariff.rent_nano_per_hour]
        mean_nano_per_hour = sum(rents) / len(rents) if rents else _FREE_FLEET_NANO_PER_HOUR
        self._lateness_price_nano = mean_nano_per_hour / 3600 * 2 * targets.first_token_s
        self._stall_horizon_s = targets.last_token_allowance_s(0, _STALLED_ANSWER_TOKENS)

    def quote(self, shape: Shape, replica: Replica, now_s: float) -> Quote:
        tariff, load, targets = replica.tariff, replica.load, self._targets
        if tariff.token_prices is not None:
            # Someone else's fleet: its queue cannot be seen, and it is taken to have room.
            charge_nano = tariff.token_prices.charge_nano(shape)
            return Quote(replica, 0.0, charge_nano, 0.0, charge_nano, 0.0, True)

        profile = tariff.profile
        prefill_s = profile.prefill_work_s(shape)
        work_s = prefill_s + profile.decode_work_s(shape, tariff.per_token_target_s)
        fare_nano = work_s * tariff.rent_nano_per_hour / 3600

        input_tokens = shape.input_tokens
        answer_tokens = shape.output_tokens / shape.sequences
        prefill_steps = (input_tokens - shape.cached_tokens) / profile.chunk_tokens + 1
        own_step_s = profile.per_decode_seq_s * shape.sequences + profile.per_kv_token_s * input_tokens
        first_allowance_s = targets.first_token_s + targets.per_prompt_token_s * input_tokens
        allowance_s = first_allowance_s + targets.per_token_s * answer_tokens

        step_s = load.step_s
        slowdown = 1 / (1 - load.prefill_share)
        first_s = load.backlog_s(now_s) + prefill_s + prefill_steps * step_s
        if load.sequences:
            # In units of the whole batch: how much must finish before this request has room.
            overfull = max(
                (load.sequences + shape.sequences) / load.max_sequences,
                (load.kv_tokens + input_tokens) / load.kv_capacity_tokens,
            )
            if overfull > 1:
                first_s += (overfull - 1) * load.mean_output_tokens(answer_tokens) * step_s * slowdown
        last_s = first_s + answer_tokens * (step_s + own_step_s) * slowdown
        used = last_s / allowance_s + load.sequences * prefill_s / self._stall_horizon_s

        idle_last_s = (
            prefill_s + prefill_steps * profile.base_s + answer_tokens * (profile.base_s + own_step_s)
        )
        idle_used = idle_last_s / allowance_s if idle_last_s < allowance_s else 1.0
        queue_price_nano = self._lateness_price_nano * (used**4 - idle_used**4)
        on_time = first_s <= first_allowance_s and last_s <= allowance_s
        return Quote(
            replica, work_s, fare_nano, queue_price_nano, fare_nano + queue_price_nano, first_s, on_time
        )
