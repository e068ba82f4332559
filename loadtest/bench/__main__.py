"""The benchmark's command line."""

import argparse
import asyncio
import platform
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import uvloop

from loadtest.bench.measures import CONNECTIONS, MEASURES, STREAMS, Measure
from loadtest.bench.processes import describe_cpu
from loadtest.bench.rounds import Result, run_rounds
from loadtest.bench.summary import summarise
from loadtest.bench.targets import Farebox, Target, VllmRouter
from policies.errors import FareboxError

_MAX_ROUNDS = 100
_MAX_SECONDS = 60


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m loadtest.bench", description="Measure Farebox's CPU time and memory beside its peers."
    )
    parser.add_argument("--vllm-router", type=Path, metavar="PATH", help="the vllm-router program")
    parser.add_argument(
        "--targets",
        nargs="+",
        choices=(Farebox.name, VllmRouter.name),
        help="default: Farebox, and each peer whose path is given",
    )
    names = [measure.name for measure in MEASURES]
    parser.add_argument("--measures", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=2.5, help="of each load; default: %(default)s")
    arguments = parser.parse_args()
    if not (0 < arguments.rounds <= _MAX_ROUNDS and 0 < arguments.seconds <= _MAX_SECONDS):
        parser.error(f"--rounds must be 1 to {_MAX_ROUNDS}, and --seconds above 0 and at most {_MAX_SECONDS}")
    if VllmRouter.name in (arguments.targets or ()) and arguments.vllm_router is None:
        parser.error("the target vllm-router needs --vllm-router PATH")
    if platform.system() != "Linux":
        parser.error("the benchmark reads /proc, so it needs Linux")
    return arguments


async def _run(
    targets: Sequence[Target], measures: Sequence[Measure], rounds: int, seconds: float
) -> list[Result]:
    # Cancelling unwinds the run, which stops the programs that it started.
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    return await run_rounds(targets, measures, rounds, seconds, lambda text: print(text, file=sys.stderr))


def main() -> None:
    arguments = _parse_arguments()
    targets: list[Target] = [Farebox()]
    if arguments.vllm_router is not None:
        targets.append(VllmRouter(arguments.vllm_router))
    targets = [target for target in targets if not arguments.targets or target.name in arguments.targets]
    measures = [measure for measure in MEASURES if measure.name in arguments.measures]
    try:
        results = uvloop.run(_run(targets, measures, arguments.rounds, arguments.seconds))
    except FareboxError as error:
        sys.exit(f"bench: {error}")
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit("bench: interrupted")
    print(f"{describe_cpu()}; Python {platform.python_version()}")
    print(f"2 KB chat requests on {CONNECTIONS} connections; {STREAMS} streams")
    print(f"Median (lowest to highest) of {arguments.rounds} rounds of {arguments.seconds:g} s\n")
    print(*summarise(results, measures), sep="\n")


if __name__ == "__main__":
    main()
