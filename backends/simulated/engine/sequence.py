"""What goes into the engine and what comes out of it."""

from collections import abc
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


@dataclass(slots=True, eq=False)
class Sequence:
    """One sample of one prompt. The caller sets the first four fields and the engine fills in the rest."""

    prompt_tokens: int
    output_tokens: int  # 0 for an embedding
    # One for each block of the prompt, standing for that block and all before it. A partial block is ignored.
    block_hashes: abc.Sequence[int] = ()
    tag: Any = None  # the caller's own

    submitted_s: float = field(default=0.0, init=False)
    scheduled_s: float = field(default=0.0, init=False)
    first_token_s: float = field(default=0.0, init=False)
    finished_s: float = field(default=0.0, init=False)
    finished: bool = field(default=False, init=False)
    cached_tokens: int = field(default=0, init=False)
    offloaded_tokens: int = field(default=0, init=False)  # of those, loaded from the offload tier
    preemptions: int = field(default=0, init=False)

    computed_tokens: int = field(default=0, init=False)  # of the prefill under way
    held_blocks: int = field(default=0, init=False)  # leading blocks that it holds in the prefix cache
    finish_step: int = field(default=0, init=False)  # set only while it decodes
    # Not kept up while it decodes, so that a step need not visit it. Ask `Engine.generated_tokens`.
    settled_output_tokens: int = field(default=0, init=False)


# The upper bounds of the buckets of vLLM's `inter_token_latency_seconds` and `iteration_tokens_total`.
INTER_TOKEN_BOUNDS_S = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)
STEP_TOKEN_BOUNDS = (1, *(2**power for power in range(3, 15)))


class Event(NamedTuple):
    kind: Literal["first-token", "finish"]
    at_s: float
    sequence: Sequence


class Stats(NamedTuple):
    """What a scrape shows. The figures after `kv_usage` are totals since the start."""

    running: int
    waiting: int  # as in vLLM, with those whose blocks are being loaded
    kv_usage: float  # a fraction; cached blocks that no sequence holds count as free
    prompt_tokens: int  # counted at the first token, cached ones included
    cached_tokens: int
    generation_tokens: int
    preemptions: int
    offloaded_tokens: int  # the cached tokens that came from the offload tier
    loading: int  # at present, and not a total
