"""The formats of trace, each known by its columns."""

from dataclasses import dataclass
from typing import Literal

from backends.tables import Layout


@dataclass(frozen=True)
class TraceFormat:
    name: str
    time: str
    input_tokens: str
    output_tokens: str
    clock: Literal["seconds", "milliseconds", "calendar"]
    optional: tuple[str, ...] = ()
    no_output_means_failed: bool = False

    @property
    def layout(self) -> Layout:
        required = (self.time, self.input_tokens, self.output_tokens)
        return Layout(self.name, required, ("tenant", *self.optional))


FORMATS = (
    TraceFormat("a plain trace", "time_s", "input_tokens", "output_tokens", "seconds"),
    TraceFormat(
        "the output of `farebox requests`",
        *("time", "input_tokens", "output_tokens"),
        clock="calendar",
        optional=("outcome", "streamed"),
    ),
    TraceFormat("an Azure trace", "TIMESTAMP", "ContextTokens", "GeneratedTokens", "calendar"),
    TraceFormat(
        "a Mooncake trace", "timestamp", "input_length", "output_length", "milliseconds", ("hash_ids",)
    ),
    TraceFormat(
        "a BurstGPT trace",
        *("Timestamp", "Request tokens", "Response tokens"),
        clock="seconds",
        no_output_means_failed=True,
    ),
)

# Known by its header line instead.
CAPTURE = TraceFormat(
    "a capture", "time", "input_tokens", "output_tokens", "calendar", ("outcome", "streamed", "hash_ids")
)
