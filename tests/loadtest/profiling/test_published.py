"""Other people's measurements of Qwen3-32B, each predicted by a fit that never saw it."""

import os
import statistics
from pathlib import Path

import pytest

from loadtest.profiling.benchmarks import Setup, read_runs
from loadtest.profiling.closed_loop import measure_runs, queues, work_in_one_latency
from loadtest.profiling.fitting import relative_rows, solve
from loadtest.profiling.measurement import Limits
from loadtest.profiling.selection import select_runs

DATA = Path(os.environ.get("FAREBOX_TEST_DATA", Path(__file__).parents[4] / "shared" / "data"))
TABLE = DATA / "benchmarks" / "measurements.csv"

pytestmark = pytest.mark.skipif(
    not TABLE.exists(), reason="needs benchmarks/measurements.csv in ../shared/data or $FAREBOX_TEST_DATA"
)


@pytest.mark.parametrize(
    "replica",
    [
        "h100 2 unstated vllm",
        "h100 4 unstated vllm",
        "h100 8 unstated vllm",
        "tpu-v6e 4 unstated vllm",
        "tpu-v6e 4 bf16 sglang-jax",
    ],
)
def test_left_out_runs_are_predicted_within_five_percent(replica):
    runs = select_runs(read_runs([TABLE], lambda _: None), Setup("Qwen3-32B", *replica.split()))
    whole = measure_runs(runs, Limits(), "", lambda _: None)
    errors = {False: [], True: []}  # by whether the run queued for KV space
    for run in runs:
        # The limits are inferred afresh too, so nothing of the run reaches its prediction.
        rest = measure_runs([other for other in runs if other is not run], Limits(), "", lambda _: None)
        work = work_in_one_latency(run.load, rest.limits.chunk_tokens.value, rest.limits.kv_tokens.value)
        error = abs(solve(relative_rows(rest.timings)) @ work / run.latency_s - 1)
        errors[queues(run.load, whole.limits.kv_tokens.value)].append(error)
    for queued, found in errors.items():
        if found:
            print(
                f"\n{replica}, {len(found)} runs{' that queued' * queued}: median {statistics.median(found):.1%}, "
                f"worst {max(found):.1%}, {sum(each > 0.05 for each in found)} over 5%"
            )
    assert len(errors[False]) >= 24
    assert statistics.mean(errors[False]) < 0.05
    assert statistics.median(errors[False] + errors[True]) < 0.05
