"""Starting and stopping a program, and reading what it and its descendants use from Linux's /proc."""

import asyncio
import os
import signal
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from loadtest.bench import BenchError

_STOP_LIMIT_S = 10.0
# Nothing may leave this machine: no telemetry, and no look-up of a tokenizer.
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
}
_INHERITED = ("PATH", "HOME", "LANG", "LD_LIBRARY_PATH", "PYTHONPATH", "TMPDIR")


class Usage(NamedTuple):
    cpu_s: float  # user and system, with that of children that have exited
    resident_bytes: int  # a page that two processes share counts twice
    pids: tuple[int, ...]


def tree_usage(root_pid: int) -> Usage:
    stats: dict[int, list[bytes]] = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # it has just exited
            # The fields from the third on; the name before them may hold spaces and brackets.
            stats[int(path.name)] = (path / "stat").read_bytes().rsplit(b")", 1)[1].split()
    pids = [root_pid] if root_pid in stats else []
    for parent in pids:  # grows as children are found
        pids += [pid for pid, fields in stats.items() if int(fields[1]) == parent]
    ticks = sum(int(field) for pid in pids for field in stats[pid][11:15])
    pages = sum(int(stats[pid][21]) for pid in pids)
    return Usage(ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE"), tuple(pids))


def describe_cpu() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, os.uname().machine)}, {len(os.sched_getaffinity(0))} cores"


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@asynccontextmanager
async def running(
    command: Sequence[str], log: Path, *, piped: bool = False
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Run a program during the block. Its output goes to `log`, unless `piped` takes its stdout."""
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ} | _OFFLINE
    with log.open("ab") as output:
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE if piped else output,
                stderr=output,
                env=environment,
            )
        except OSError as error:
            raise BenchError(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        yield process
    finally:
        await _stop(process)


async def _stop(process: asyncio.subprocess.Process) -> None:
    if process.returncode is not None:
        return
    with suppress(ProcessLookupError):
        process.terminate()
    try:
        await asyncio.wait_for(process.wait(), _STOP_LIMIT_S)
    except TimeoutError:
        for pid in tree_usage(process.pid).pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        await process.wait()
