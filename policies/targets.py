"""When a request is on time."""

from msgspec import Struct


class LatencyTargets(Struct, frozen=True, gc=False):
    first_token_s: float = 3.0
    per_prompt_token_s: float = 0.0002
    per_token_s: float = 0.05

    def first_token_allowance_s(self, input_tokens: float) -> float:
        return self.first_token_s + self.per_prompt_token_s * input_tokens

    def last_token_allowance_s(self, input_tokens: float, output_tokens: float) -> float:
        return self.first_token_s + self.per_prompt_token_s * input_tokens + self.per_token_s * output_tokens
