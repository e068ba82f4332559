"""The built-in workloads. They are made up to load a server in one way each, and are not measured traffic."""

from collections.abc import Callable, Iterator
from math import log
from operator import attrgetter
from random import Random
from typing import NamedTuple

from loadtest.traces.request import BLOCK_TOKENS, TraceRequest

_SHARED_BLOCK = 0  # a system prompt
_BLOCKS_FOR_EACH_USER = 1000


class Workload(NamedTuple):
    generate: Callable[[Random], Iterator[TraceRequest]]
    concurrency: int | None = None  # for one that has no times

    def requests(self, seed: int) -> list[TraceRequest]:
        return sorted(self.generate(Random(seed)), key=attrgetter("time_s"))


def _chat(random: Random) -> Iterator[TraceRequest]:
    """100 users come in five bursts. Each turn repeats the conversation so far."""
    for user in range(100):
        time_s = user // 20 * 20 + random.expovariate(1 / 1.5)
        history_tokens = BLOCK_TOKENS
        for _ in range(random.randint(1, 6)):
            history_tokens += _length(random, median=60, most=500)
            output_tokens = _length(random, median=150, most=600)
            first_own = 1 + user * _BLOCKS_FOR_EACH_USER
            own_blocks = range(first_own, first_own + history_tokens // BLOCK_TOKENS - 1)
            yield TraceRequest(time_s, history_tokens, output_tokens, "chat", (_SHARED_BLOCK, *own_blocks))
            history_tokens += output_tokens
            time_s += output_tokens * 0.05 + random.uniform(2, 12)  # to read the answer, and to type


def _stress(random: Random) -> Iterator[TraceRequest]:
    for _ in range(1000):
        yield TraceRequest(0.0, random.randint(64, 1536), random.randint(16, 512), "stress")


def _rag_32k(random: Random) -> Iterator[TraceRequest]:
    for time_s in _arrivals_s(random, requests=100, mean_gap_s=4):
        input_tokens = random.randint(28_000, 32_000)
        yield TraceRequest(time_s, input_tokens, _length(random, 200, 700), "rag-32k", (_SHARED_BLOCK,))


def _long_100k(random: Random) -> Iterator[TraceRequest]:
    for time_s in _arrivals_s(random, requests=20, mean_gap_s=30):
        yield TraceRequest(time_s, random.randint(90_000, 110_000), _length(random, 400, 1500), "long-100k")


def _reasoning(random: Random) -> Iterator[TraceRequest]:
    for time_s in _arrivals_s(random, requests=100, mean_gap_s=4):
        yield TraceRequest(time_s, _length(random, 300, 2000), _length(random, 3000, 16_000), "reasoning")


def _arrivals_s(random: Random, requests: int, mean_gap_s: float) -> Iterator[float]:
    time_s = 0.0
    for _ in range(requests):
        yield time_s
        time_s += random.expovariate(1 / mean_gap_s)


def _length(random: Random, median: int, most: int) -> int:
    return max(1, min(most, round(random.lognormvariate(log(median), 0.6))))


WORKLOADS = {
    "chat": Workload(_chat),
    "stress": Workload(_stress, concurrency=1000),
    "rag-32k": Workload(_rag_32k),
    "long-100k": Workload(_long_100k),
    "reasoning": Workload(_reasoning),
}
