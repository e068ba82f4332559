"""One engine's histograms, with vLLM's names and buckets."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence as Bounds

from backends.simulated.engine import Engine, Sequence
from backends.simulated.engine.sequence import INTER_TOKEN_BOUNDS_S, STEP_TOKEN_BOUNDS

_REQUEST_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)


class Histogram:
    def __init__(self, bounds: Bounds[float]) -> None:
        self.bounds = bounds
        self.bound_labels = [*(str(float(bound)) for bound in bounds), "+Inf"]
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Histograms:
    def __init__(self, context_tokens: int) -> None:
        tokens = [
            size for power in range(8) for lead in (1, 2, 5) if (size := lead * 10**power) <= context_tokens
        ]
        bounds: dict[str, Bounds[float]] = {
            "request_prompt_tokens": tokens,
            "request_generation_tokens": tokens,
            "request_prefill_kv_computed_tokens": tokens,
            "request_params_max_tokens": tokens,
            "iteration_tokens_total": STEP_TOKEN_BOUNDS,
            "time_to_first_token_seconds": _FIRST_TOKEN_S,
            "inter_token_latency_seconds": INTER_TOKEN_BOUNDS_S,
            "request_time_per_output_token_seconds": INTER_TOKEN_BOUNDS_S,
            "e2e_request_latency_seconds": _REQUEST_S,
            "request_queue_time_seconds": _REQUEST_S,
            "request_inference_time_seconds": _REQUEST_S,
            "request_prefill_time_seconds": _REQUEST_S,
            "request_decode_time_seconds": _REQUEST_S,
            "request_num_preemptions": (1, 2, 3, 4, 5, 10, 20),
        }
        self.by_name = {name: Histogram(each) for name, each in bounds.items()}
        self.finish_reasons: Counter[str] = Counter()

    def copy_steps(self, engine: Engine) -> None:
        """The engine counts its steps itself, because the fleet simulator's scrapes need them too."""
        gaps, steps = self.by_name["inter_token_latency_seconds"], self.by_name["iteration_tokens_total"]
        stats = engine.stats()
        gaps.counts, gaps.total = engine.inter_token_counts, engine.inter_token_sum_s
        steps.counts = engine.step_token_counts
        steps.total = stats.prompt_tokens - stats.cached_tokens + stats.generation_tokens

    def record_first_token(self, sequence: Sequence) -> None:
        self.by_name["time_to_first_token_seconds"].observe(sequence.first_token_s - sequence.submitted_s)

    def record_finish(self, sequence: Sequence, finish_reason: str, max_tokens: int) -> None:
        self.finish_reasons[finish_reason] += 1
        decode_s = sequence.finished_s - sequence.first_token_s
        for name, value in (
            ("request_prompt_tokens", sequence.prompt_tokens),
            ("request_generation_tokens", sequence.output_tokens),
            ("request_prefill_kv_computed_tokens", sequence.prompt_tokens - sequence.cached_tokens),
            ("request_params_max_tokens", max_tokens),
            ("request_time_per_output_token_seconds", decode_s / max(1, sequence.output_tokens - 1)),
            ("e2e_request_latency_seconds", sequence.finished_s - sequence.submitted_s),
            ("request_queue_time_seconds", sequence.scheduled_s - sequence.submitted_s),
            ("request_inference_time_seconds", sequence.finished_s - sequence.scheduled_s),
            ("request_prefill_time_seconds", sequence.first_token_s - sequence.scheduled_s),
            ("request_decode_time_seconds", decode_s),
            ("request_num_preemptions", sequence.preemptions),
        ):
            self.by_name[name].observe(value)
