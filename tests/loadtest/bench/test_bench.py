import json
import os
import subprocess
import sys
from contextlib import AsyncExitStack
from itertools import islice

import pytest
from prometheus_client.parser import text_string_to_metric_families

from backends.metrics import parse_scrape
from gateway.config.loader import config_warnings, load_config
from loadtest.bench import BenchError, wire
from loadtest.bench.client import Endpoint, connect
from loadtest.bench.measures import MEASURES, STREAMS, Load, chat_bodies, send_requests, send_streams
from loadtest.bench.processes import free_ports, tree_usage
from loadtest.bench.rounds import Result, Sample, run_rounds
from loadtest.bench.summary import summarise
from loadtest.bench.targets import Farebox, Target
from loadtest.bench.upstream import start_server

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")


@pytest.fixture
async def upstream():
    async with AsyncExitStack() as stack:
        yield Endpoint(await start_server(stack), "key")


def test_prompts_are_2_kb_and_never_repeat():
    bodies = list(islice(chat_bodies(1), 200))
    assert len(set(bodies)) == 200
    assert all(1900 < len(body) < 2200 for body in bodies)


async def test_the_upstream_counts_what_the_client_verifies(upstream):
    requests, streams = await send_requests(upstream, 0.02, 1), await send_streams(upstream, 0.06, 1)
    assert (streams.requests, streams.units) == (STREAMS, 3 * STREAMS)
    async with connect(upstream) as connection:
        metrics = (await connection.get(b"/metrics")).body
    assert parse_scrape(metrics).generation_tokens_total == 64 * requests.requests + streams.units
    assert 55_000 < len(metrics) < 65_000
    assert len(list(text_string_to_metric_families(metrics.decode()))) > 20


async def test_replies_are_json_with_usage(upstream):
    streamed = chat_bodies(1, max_tokens=2, stream=True, stream_options={"include_usage": True})
    async with connect(upstream) as connection:
        whole = await connection.post(b"/v1/chat/completions", next(chat_bodies(1, max_tokens=40)))
        stream = await connection.post(b"/v1/chat/completions", next(streamed))
    assert json.loads(whole.body)["usage"]["completion_tokens"] == 40
    *events, usage = (json.loads(event[6:]) for event in stream.body.split(b"\n\n")[:-2])
    assert [event["choices"][0]["finish_reason"] for event in events] == [None, None, "length"]
    assert usage["usage"]["completion_tokens"] == 2


async def test_a_lost_chunk_fails_the_run(upstream, monkeypatch):
    monkeypatch.setattr(wire, "token_chunk", lambda *_, last: b"")
    with pytest.raises(BenchError, match="expected 2 chunks"):
        await send_streams(upstream, 0.04, 1)


async def test_a_refusal_fails_the_run(upstream, monkeypatch):
    monkeypatch.setattr(wire, "completion", lambda *_: wire.reply(b"{}", status=b"429 Too Many Requests"))
    with pytest.raises(BenchError, match="status 429"):
        await send_requests(upstream, 0.02, 1)


@needs_proc
def test_usage_covers_descendants():
    child = (
        "import time\nheld = b'x' * 2**26\nwhile time.process_time() < 0.2: pass\nprint(flush=True)\ninput()"
    )
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    with subprocess.Popen(
        [sys.executable, "-c", parent], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as tree:
        tree.stdout.readline()
        usage = tree_usage(tree.pid)
        tree.communicate(b"\n")
    assert len(usage.pids) == 2
    assert usage.cpu_s >= 0.15
    assert usage.resident_bytes > 2**26


@needs_proc
async def test_a_target_that_cannot_start_is_reported_with_its_log_and_nothing_is_left_running():
    class Broken(Target):
        name, ready_path = "broken", b"/health"
        api = metrics = Endpoint(free_ports(1)[0], "key")

        def prepare(self, upstream_urls, folder):
            return [sys.executable, "-c", "raise SystemExit('no licence')"]

    before = tree_usage(os.getpid()).pids
    with pytest.raises(BenchError, match="broken: exited with 1 before it was ready\nno licence"):
        await run_rounds([Broken()], MEASURES, 1, 0.1, print)
    assert set(tree_usage(os.getpid()).pids) <= set(before)


def test_farebox_is_measured_with_keys_and_prices(tmp_path):
    command = Farebox().prepare(["http://127.0.0.1:1", "http://127.0.0.1:2"], tmp_path)
    config = load_config(tmp_path / command[-1])
    assert (len(config.tenants), len(config.backends), config_warnings(config)) == (1, 2, [])


def test_ratios_pair_the_rounds():
    def result(name, *cpu_s):
        return Result(name, {"requests": [Sample(Load(10_000, 10_000, 10_000), 1.0, each) for each in cpu_s]})

    text = "\n".join(summarise([result("a", 1, 4, 3), result("b", 1, 1, 2)], MEASURES[:1]))
    assert "300.0 (100.0 to 400.0)" in text
    assert "1.50 (1.00 to 4.00)" in text


@needs_proc
async def test_a_short_run_of_farebox_agrees_with_its_ledger():
    (result,) = await run_rounds([Farebox()], MEASURES[1:], 1, 0.04, print)
    assert result.samples["streams"][0].load.units == 2 * STREAMS
    assert f"each of {2 * STREAMS} requests" in result.verified  # the warm-up and the round
    assert result.peak_resident_bytes > 0
