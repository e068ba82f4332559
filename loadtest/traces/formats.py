"""The formats of trace, each known by its columns, and the columns that all of them have."""

from dataclasses import dataclass
from typing import Literal

from backends.tables import Layout, Table
from gateway.text import without_formula_guards
from loadtest.traces.request import MAX_TOKENS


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

SESSIONS = Layout(
    "a trace of sessions",
    ("session", "think_s", "input_tokens", "output_tokens", "shared_tokens", "system_tokens", "stop"),
    ("tenant",),
)

LAYOUTS = (*(each.layout for each in FORMATS), SESSIONS)


def token_counts(table: Table, column: str) -> list[int]:
    counts = table.integers(column)
    if counts and not 0 <= min(counts) <= max(counts) <= MAX_TOKENS:
        row = next(row for row, tokens in enumerate(counts) if not 0 <= tokens <= MAX_TOKENS)
        raise table.error(row, column, f"is not between 0 and {MAX_TOKENS:,}")
    return counts


def tenants(table: Table) -> list[str]:
    """A row that names no tenant belongs to one that is named after the file."""
    written = table.texts("tenant")
    names = {each: without_formula_guards(each) or table.path.stem for each in set(written)}
    return [names[each] for each in written]
