"""What a user can set that changes the requests or their timing."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

_STORED_ONLY_IF_SET = ("users", "duration_s", "hide_lengths")


class Settings(Struct, frozen=True, kw_only=True):
    """Stored in a run's header. Exactly one of the first two is set by then."""

    speed: float | None = None
    concurrency: int | None = None
    limit: int | None = None
    seed: int = 0
    stream: bool = True
    timeout_s: float = 600.0
    max_output_tokens: int | None = None
    max_context_tokens: int | None = None
    temperature: float | None = None
    users: int | None = None
    duration_s: float | None = None
    hide_lengths: bool = False

    def as_stored(self) -> dict[str, Any]:
        """Runs are compared only if their settings are equal, and older runs lack some of the keys."""
        return {key: value for key, value in asdict(self).items() if value or key not in _STORED_ONLY_IF_SET}

    def capped_output(self, tokens: int) -> int:
        return max(1, min(tokens, self.max_output_tokens or tokens))

    def fitted(self, input_tokens: int, output_tokens: int) -> tuple[int, int]:
        """The lengths of a made-up request. Its prompt gives way first, down to half of the context."""
        if (context := self.max_context_tokens) is None:
            return input_tokens, output_tokens
        output_tokens = min(output_tokens, max(context - input_tokens, context // 2))
        return min(input_tokens, context - output_tokens), output_tokens
