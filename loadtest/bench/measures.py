"""The loads that a proxy is put under. Each checks every reply, so that failing fast never looks cheap."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import NamedTuple

import msgspec

from loadtest.bench import BenchError, wire
from loadtest.bench.client import Endpoint, Reply, connect

CONNECTIONS = 64
STREAMS = 128
_CHAT = b"/v1/chat/completions"
_SYSTEM_PROMPTS = 8
_SYSTEM_CHARACTERS = 500
_USER_CHARACTERS = 1250  # with the system prompt and JSON around it, a body of 2 KB
_OUTPUT_TOKENS = 64  # of a reply that is not streamed


class Load(NamedTuple):
    """What was sent and verified."""

    requests: int
    units: int  # what the CPU time is divided by
    reads: int  # by the client


class Measure(NamedTuple):
    name: str
    unit: str
    run: Callable[[Endpoint, float, int], Awaitable[Load]]  # takes seconds and a seed


def chat_bodies(seed: int, **fields: object) -> Iterator[bytes]:
    """A few system prompts that recur, each followed by text that never does."""
    rng = random.Random(seed)
    corpus = " ".join(rng.choices(wire.WORDS, k=20_000))

    def passage(length: int) -> str:
        start = rng.randrange(len(corpus) - length)
        return corpus[start : start + length]

    systems = [passage(_SYSTEM_CHARACTERS) for _ in range(_SYSTEM_PROMPTS)]
    while True:
        messages = [
            {"role": "system", "content": rng.choice(systems)},
            {"role": "user", "content": f"{rng.getrandbits(48):x} {passage(_USER_CHARACTERS)}"},
        ]
        yield msgspec.json.encode({"model": wire.MODEL, "messages": messages, "temperature": 0.7, **fields})


async def send_requests(endpoint: Endpoint, seconds: float, seed: int) -> Load:
    """A closed loop of requests that are not streamed."""
    bodies = chat_bodies(seed, max_tokens=_OUTPUT_TOKENS)
    usage = b'"completion_tokens":%d' % _OUTPUT_TOKENS
    deadline_s = time.monotonic() + seconds

    async def keep_sending() -> Load:
        sent = reads = 0
        async with connect(endpoint) as connection:
            while not sent or time.monotonic() < deadline_s:
                reply = await connection.post(_CHAT, next(bodies))
                _require(reply, usage in reply.body, "a whole completion")
                sent += 1
                reads += reply.reads
        return Load(sent, sent, reads)

    return await _together(keep_sending, CONNECTIONS)


async def send_streams(endpoint: Endpoint, seconds: float, seed: int) -> Load:
    """Streams that all last the whole time. Their set-up is counted in with their chunks."""
    chunks = max(1, round(seconds / wire.STEP_S))
    bodies = chat_bodies(seed, max_tokens=chunks, stream=True)

    async def read_stream() -> Load:
        async with connect(endpoint) as connection:
            reply = await connection.post(_CHAT, next(bodies))
        whole = reply.body.count(wire.CONTENT_MARK) == chunks and reply.body.endswith(wire.DONE)
        _require(reply, whole, f"{chunks} chunks and [DONE]")
        return Load(1, chunks, reply.reads)

    return await _together(read_stream, STREAMS)


def _require(reply: Reply, whole: bool, expected: str) -> None:
    if reply.status != 200 or not whole:
        raise BenchError(
            f"expected {expected}, but got status {reply.status} ending in {reply.body[-300:]!r}"
        )


async def _together(caller: Callable[[], Coroutine[None, None, Load]], count: int) -> Load:
    tasks = [asyncio.create_task(caller()) for _ in range(count)]
    try:
        return Load(*map(sum, zip(*await asyncio.gather(*tasks), strict=True)))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


MEASURES = (
    Measure("requests", "request", send_requests),
    Measure("streams", "streamed chunk", send_streams),
)
