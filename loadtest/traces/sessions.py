"""Traces of sessions, and the turns that one user sends when playing them in a closed loop."""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from random import Random

from msgspec import Struct

from loadtest.traces.request import BLOCK_TOKENS, TraceRequest

# Block hashes start here, far above those that the trace reader gives out.
_FIRST_HASH = 1 << 48
_HASHES_PER_USER = 1 << 32


class Turn(Struct, frozen=True, gc=False):
    think_s: float  # the pause before it
    input_tokens: int
    output_tokens: int
    shared_tokens: int  # the prefix shared with the session's previous turn
    system_tokens: int  # the prefix that all sessions share
    calls_tool: bool


class Session(Struct, frozen=True):
    tenant: str
    turns: tuple[Turn, ...]


def user_turns(sessions: Sequence[Session], user: int, seed: int = 0) -> Iterator[tuple[float, TraceRequest]]:
    """Each turn's pause and request, without end. The requests' times are zero.

    A user begins at a turn drawn from the whole trace, so prompts have their usual lengths from the start.
    Later sessions are drawn at random. A session that is played twice shares only the system prefix.
    """
    random, new_hashes = Random(f"user {seed} {user}"), count(_FIRST_HASH + (user + 1) * _HASHES_PER_USER)
    (session,) = random.choices(sessions, [len(each.turns) for each in sessions])
    first_turn = random.randrange(len(session.turns))
    while True:
        hashes: tuple[int, ...] = ()
        for turn in session.turns[first_turn:]:
            blocks = turn.input_tokens // BLOCK_TOKENS
            system = range(_FIRST_HASH, _FIRST_HASH + turn.system_tokens // BLOCK_TOKENS)
            kept = max(tuple(system), hashes[: turn.shared_tokens // BLOCK_TOKENS], key=len)[:blocks]
            hashes = (*kept, *islice(new_hashes, blocks - len(kept)))
            sizes = turn.input_tokens, turn.output_tokens
            yield turn.think_s, TraceRequest(0.0, *sizes, session.tenant, hashes, calls_tool=turn.calls_tool)
        session, first_turn = random.choice(sessions), 0
