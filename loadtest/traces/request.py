"""One request of a trace, whatever format it came in."""

from collections.abc import Sequence

from msgspec import Struct

BLOCK_TOKENS = 512


class TraceRequest(Struct, frozen=True, gc=False):
    time_s: float
    input_tokens: int  # at least 1
    output_tokens: int
    tenant: str
    # One for each BLOCK_TOKENS of the prompt, standing for that block and all before it. Empty if unknown.
    block_hashes: Sequence[int] = ()
    streamed: bool = True
