"""Each policy's capacity, and what the router's gain costs the requests that a scheduler could sacrifice."""

from concurrent.futures import Executor
from pathlib import Path
from statistics import geometric_mean

from gateway.reports.wording import Block, Table
from loadtest.routing_bench.fleets import FLEETS, WORKLOADS, scenario, workload
from loadtest.simulation.bound import fluid_bound
from loadtest.simulation.capacity import find_capacity
from loadtest.simulation.summary import Summary, summarize
from loadtest.simulation.trial import run_looped
from policies.settings import POLICY_NAMES, PolicyName

_BASELINES = POLICY_NAMES[1:]
_TAILS = (
    ("on time", "on_time"),
    ("longest tenth of prompts", "on_time_longest_prompts"),
    ("longest tenth of outputs", "on_time_longest_outputs"),
)


def capacities(traces: Path, fleet: str, workers: Executor) -> list[Block]:
    searches = {
        (policy, name): workers.submit(_capacity, traces, fleet, name, policy)
        for name in WORKLOADS
        for policy in POLICY_NAMES
    }
    found = {key: search.result() for key, search in searches.items()}
    best = {name: max(_BASELINES, key=lambda policy: found[policy, name]) for name in WORKLOADS}
    gains = [found["cost", name] / found[best[name], name] for name in WORKLOADS]
    bounds = (fluid_bound(scenario(FLEETS[fleet]), workload(traces, name)) for name in WORKLOADS)
    rows: list[tuple[object, ...]] = [
        *(
            (policy, *(f"{found[policy, name]:.3f}" for name in WORKLOADS))
            for policy in (*_BASELINES, "cost")
        ),
        ("fluid bound", *(f"{bound:.3f}" for bound in bounds)),
        ("cost / best baseline", *(f"{gain:.2f}" for gain in gains)),
    ]
    blocks: list[Block] = [
        f"Capacity of the {fleet} fleet, as a multiple of the trace's own rate",
        Table(("policy", *WORKLOADS), rows),
        f"Geometric mean of the gain: {geometric_mean(gains):.3f}",
    ]
    if fleet == "reference":
        loads = {name: (found[best[name], name], found["cost", name]) for name in WORKLOADS}
        blocks += _tails(traces, best, loads, workers)
    return blocks


def _capacity(traces: Path, fleet: str, name: str, policy: PolicyName) -> float:
    return find_capacity(scenario(FLEETS[fleet], policy), workload(traces, name)).speed


def _at_speed(traces: Path, name: str, policy: PolicyName, speed: float) -> Summary:
    return summarize(run_looped(scenario(policy=policy), workload(traces, name), speed))


def _tails(
    traces: Path, best: dict[str, PolicyName], loads: dict[str, tuple[float, float]], workers: Executor
) -> list[Block]:
    runs = {
        (name, speed): [
            workers.submit(_at_speed, traces, name, policy, speed) for policy in ("cost", best[name])
        ]
        for name, speeds in loads.items()
        for speed in speeds
    }
    rows: list[tuple[object, ...]] = []
    for (name, speed), pair in runs.items():
        own, rival = (run.result() for run in pair)
        shares = (f"{own[key]:.1%} / {rival[key]:.1%}" for _, key in _TAILS)
        p99 = f"{own['first_token_s']['p99']:.1f} / {rival['first_token_s']['p99']:.1f}"
        worst = f"{own['worst_wait_s']:.1f} / {rival['worst_wait_s']:.1f}"
        rows.append((name, f"{speed:.3f}", best[name], *shares, p99, worst))
    headings = (
        "workload",
        "load",
        "baseline",
        *(label for label, _ in _TAILS),
        "p99 first token s",
        "worst wait s",
    )
    return [
        "cost / best baseline at the same load: the baseline's capacity, then cost's",
        Table(headings, rows),
    ]
