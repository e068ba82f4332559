"""How long steps take.

A run is a series of steps with the same batch. Each adds one token of context to every sequence, so their
times form an arithmetic series, and the end of any one of them has a closed form.
"""

import random
from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from policies.profile import Profile

JITTER_PERIOD_STEPS = 4096


class Padding:
    """A TPU runs compiled shapes: 16, 32, 64... tokens and 8, 16, 32... sequences a step."""

    def tokens(self, count: int) -> int:
        return max(16, 1 << (count - 1).bit_length())

    def sequences(self, count: int) -> int:
        return max(8, 1 << (count - 1).bit_length())


class Pipeline(NamedTuple):
    """What a real engine does around and during a step, which a profile's straight line leaves out."""

    # vLLM plans each step while the one before it runs, so a new request misses one more step.
    async_scheduling: bool = False
    request_overhead_s: float = 0.0  # HTTP and tokenizing, before the scheduler sees a request
    # This part of `base_s` reads the weights, which goes on while a step's prompt tokens are computed.
    weights_read_s: float = 0.0


class Jitter:
    """A log-normal factor with mean 1 for each step, drawn ahead so that runs can be summed at once."""

    def __init__(self, sigma: float, seed: int = 0) -> None:
        draw = random.Random(seed).lognormvariate
        factors = [draw(-sigma * sigma / 2, sigma) for _ in range(JITTER_PERIOD_STEPS)]
        self._sums = list(accumulate(factors, initial=0.0))
        self._moments = list(accumulate((i * factor for i, factor in enumerate(factors)), initial=0.0))

    def series_s(self, phase: int, steps: int, first_s: float, growth_s: float) -> float:
        total = self._sums[phase + steps] - self._sums[phase]
        moment = self._moments[phase + steps] - self._moments[phase] - phase * total
        return first_s * total + growth_s * moment


class Run:
    """The steps under way. An engine has one, and begins it anew whenever the batch changes."""

    def __init__(
        self, profile: Profile, padding: Padding | None, jitter: Jitter | None, weights_read_s: float
    ) -> None:
        self._profile = profile
        self._padding = padding
        self._jitter = jitter
        self._weights_read_s = min(weights_read_s, profile.base_s)
        self.speed = 1.0  # applies from the next `begin`
        self.steps = 0
        self.steps_done = 0
        self.first_s = 0.0  # the length of the first step, before jitter
        self._start_s = self._growth_s = 0.0
        self._phase = 0

    def begin(
        self,
        start_s: float,
        step_number: int,
        steps: int,
        decoding: int,
        context_tokens: int,
        prefilling: int,
        prefill_tokens: int,
        attention_pairs: float,
    ) -> None:
        profile = self._profile
        charged_tokens, charged_sequences = prefill_tokens, decoding
        if self._padding is not None:
            # Padding is computed like real input, but has no context to attend to.
            tokens, sequences = prefill_tokens + decoding, prefilling + decoding
            charged_tokens += min(self._padding.tokens(tokens), profile.chunk_tokens) - tokens
            charged_sequences += min(self._padding.sequences(sequences), profile.max_seqs) - sequences
        self.first_s = (
            profile.base_s
            + profile.per_prefill_token_s * charged_tokens
            + profile.per_decode_seq_s * charged_sequences
            + profile.per_kv_token_s * context_tokens
            + profile.per_attention_pair_s * attention_pairs
        ) / self.speed
        if self._weights_read_s:
            hidden_s = min(self._weights_read_s, profile.per_prefill_token_s * charged_tokens)
            self.first_s -= hidden_s / self.speed
        self._growth_s = profile.per_kv_token_s * decoding / self.speed
        if self._jitter is not None:
            self._phase = step_number % JITTER_PERIOD_STEPS
            steps = min(steps, JITTER_PERIOD_STEPS - self._phase)
        self._start_s = start_s
        self.steps = steps
        self.steps_done = 0

    def end_s(self, steps: int) -> float:
        """When the run's first `steps` steps are over."""
        if self._jitter is not None:
            return self._start_s + self._jitter.series_s(self._phase, steps, self.first_s, self._growth_s)
        return self._start_s + steps * (self.first_s + self._growth_s * (steps - 1) / 2)

    def steps_over_by(self, now_s: float) -> int:
        """How many steps have ended, never counting the last: that one changes the batch."""
        first = self.steps_done + 1
        if self.end_s(first) > now_s:
            return self.steps_done
        return bisect_right(range(self.steps), now_s, lo=first, key=self.end_s) - 1
