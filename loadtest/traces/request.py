"""One request of a trace, whatever format it came in."""

from collections.abc import Sequence

from msgspec import Struct

BLOCK_TOKENS = 512
MAX_TOKENS = 100_000_000
# The others never produced their output, so its length is unknown.
OUTCOMES_WITH_A_SIZE = ("ok", "cancelled", "")


class TraceRequest(Struct, frozen=True, gc=False):
    time_s: float
    input_tokens: int  # at least 1
    output_tokens: int
    tenant: str
    # One for each BLOCK_TOKENS of the prompt, standing for that block and all before it. Empty if unknown.
    block_hashes: Sequence[int] = ()
    streamed: bool = True
    calls_tool: bool = False  # its answer ends in a tool call, and not in a final answer
