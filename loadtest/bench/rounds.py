"""One run: start everything, warm it up, then measure the targets in turn, round after round.

Taking turns within each round exposes every target to the same neighbours on a noisy machine.
"""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from loadtest.bench import BenchError
from loadtest.bench.client import Endpoint, connect
from loadtest.bench.measures import Load, Measure
from loadtest.bench.processes import running, tree_usage
from loadtest.bench.targets import Target

_START_LIMIT_S = 60.0
_OVERRUN_LIMIT_S = 60.0  # beyond a load's own length
_WARM_UP_S = 1.0
_SCRAPE_INTERVAL_S = 1.0
_MEMORY_INTERVAL_S = 0.25
_LOG_TAIL_CHARACTERS = 2000


class Sample(NamedTuple):
    load: Load
    load_s: float
    cpu_s: float

    @property
    def cpu_us_per_unit(self) -> float:
        return self.cpu_s * 1e6 / self.load.units


@dataclass
class Result:
    target: str
    samples: dict[str, list[Sample]] = field(default_factory=dict)  # by measure, one a round
    peak_resident_bytes: int = 0
    verified: str | None = None


class _Subject:
    """A target that is running."""

    def __init__(self, target: Target, process: asyncio.subprocess.Process, log: Path) -> None:
        self.result = Result(target.name)
        self._target = target
        self._process = process
        self._log = log
        self._requests = 0

    async def wait_until_ready(self) -> None:
        async with self._step(_START_LIMIT_S):
            while self._process.returncode is None:
                with suppress(BenchError):  # not listening yet
                    if await _status(self._target.api, self._target.ready_path) == 200:
                        return
                await asyncio.sleep(0.1)
            raise BenchError(f"exited with {self._process.returncode} before it was ready")

    async def sample(self, measure: Measure, seconds: float, seed: int) -> Sample:
        async with self._step(seconds + _OVERRUN_LIMIT_S), asyncio.TaskGroup() as tasks:
            memory = tasks.create_task(self._watch_memory())
            scrapes = tasks.create_task(self._scrape_metrics())
            cpu_before_s, started_s = self._read_cpu_s(), time.monotonic()
            load = await measure.run(self._target.api, seconds, seed)
            load_s = time.monotonic() - started_s
            scrapes.cancel()
            self._requests += load.requests
            await self._target.catch_up(self._requests)
            memory.cancel()
            return Sample(load, load_s, self._read_cpu_s() - cpu_before_s)

    async def verify(self) -> None:
        async with self._step(_OVERRUN_LIMIT_S):
            self.result.verified = await self._target.verify(self._requests)

    def _read_cpu_s(self) -> float:
        usage = tree_usage(self._process.pid)
        if not usage.pids:
            raise BenchError("exited during the run")
        self.result.peak_resident_bytes = max(self.result.peak_resident_bytes, usage.resident_bytes)
        return usage.cpu_s

    async def _watch_memory(self) -> None:
        while True:
            await asyncio.sleep(_MEMORY_INTERVAL_S)
            self._read_cpu_s()

    async def _scrape_metrics(self) -> None:
        while (status := await _status(self._target.metrics, b"/metrics")) == 200:  # noqa: ASYNC110
            await asyncio.sleep(_SCRAPE_INTERVAL_S)
        raise BenchError(f"/metrics answered {status}")

    @asynccontextmanager
    async def _step(self, limit_s: float) -> AsyncIterator[None]:
        """Bound a step, and put the target's name and log on its failure."""
        try:
            async with asyncio.timeout(limit_s):
                yield
        except* (BenchError, TimeoutError) as group:
            cause = str(group.exceptions[0]) or f"did not finish within {limit_s:g} s"
            log = self._log.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]
            failure = BenchError(f"{self._target.name}: {cause}\n{log}".rstrip())
        else:
            return
        raise failure


async def run_rounds(
    targets: Sequence[Target],
    measures: Sequence[Measure],
    rounds: int,
    seconds: float,
    progress: Callable[[str], None],
) -> list[Result]:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="farebox-bench-")))
        upstream_urls = await start_upstream(stack, folder / "upstream.log")
        subjects = [
            await start_target(stack, target, upstream_urls, folder / target.name) for target in targets
        ]
        progress("warming up")
        for measure in measures:
            for subject in subjects:
                await subject.sample(measure, min(seconds, _WARM_UP_S), seed=0)
        for number in range(1, rounds + 1):
            progress(f"round {number} of {rounds}")
            for measure in measures:
                for subject in subjects if number % 2 else reversed(subjects):
                    sample = await subject.sample(measure, seconds, seed=number)
                    subject.result.samples.setdefault(measure.name, []).append(sample)
        for subject in subjects:
            await subject.verify()
        return [subject.result for subject in subjects]


async def start_upstream(stack: AsyncExitStack, log: Path) -> list[str]:
    command = [sys.executable, "-m", "loadtest.bench.upstream"]
    process = await stack.enter_async_context(running(command, log, piped=True))
    ports = (await process.stdout.readline()).split() if process.stdout else []
    if not ports:
        raise BenchError(f"the upstream did not start\n{await asyncio.to_thread(log.read_text)}")
    return [f"http://127.0.0.1:{int(port)}" for port in ports]


async def start_target(
    stack: AsyncExitStack, target: Target, upstream_urls: list[str], folder: Path
) -> _Subject:
    await asyncio.to_thread(folder.mkdir, exist_ok=True)
    log = folder / "log"
    process = await stack.enter_async_context(running(target.prepare(upstream_urls, folder), log))
    subject = _Subject(target, process, log)
    await subject.wait_until_ready()
    return subject


async def _status(endpoint: Endpoint, path: bytes) -> int:
    async with connect(endpoint) as connection:
        return (await connection.get(path)).status
