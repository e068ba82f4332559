"""Learning from nothing but a URL and a price, on servers that take real time."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from backends.simulated import Unhealthy
from tests.e2e.harness import backend, body_for, eventually, farebox


def learned(gateway):
    return {name: each["learned"] for name, each in gateway.backends().items()}


def teach(gateway, stream):
    def ask(number):
        return gateway.went_to(
            "completions", stream=stream, prompt=f"{number} " * 50, tokens=16, ignore_eos=True
        )

    def has_learned():
        with ThreadPoolExecutor(3) as callers:
            list(callers.map(ask, range(12)))
        return all(each["samples"] >= 12 for each in learned(gateway).values())

    eventually(has_learned, 60)
    return [ask(number) for number in range(10)]


@pytest.mark.parametrize("stream", [True, False])
def test_the_dearer_backend_wins_once_it_is_found_to_be_much_faster(serve, simulated, stream):
    fast, slow = simulated(time_scale=0.15), simulated(time_scale=1.2)
    gateway = serve(backends=[backend("fast", fast, 3), backend("slow", slow, 2)])
    assert teach(gateway, stream).count("fast") >= 8
    found = learned(gateway)
    assert found["slow"]["profile"]["base_s"] > 2 * found["fast"]["profile"]["base_s"]
    assert found["slow"]["timing_error"] is not None
    assert gateway.status()["prediction_error"]["output_tokens"] == 0
    assert 'farebox_backend_timing_error_ratio{backend="slow"}' in gateway.get("/metrics").text


def test_a_stream_that_its_caller_held_up_teaches_nothing(serve, simulated):
    server = simulated(metric_names="none", max_model_len=60_000)
    gateway = serve(backends=[backend("gpu", server)])
    body = json.dumps(body_for("completions", True, 40_000, ignore_eos=True))  # more than sockets buffer

    def has_stopped_sending():
        sent = [received.output_tokens for received in server.requests]
        time.sleep(0.3)
        return any(sent) and sent == [received.output_tokens for received in server.requests]

    with socket.socket() as caller:
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
        caller.connect(("127.0.0.1", gateway.http.base_url.port))
        head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\nconnection: close\r\ncontent-length: {len(body)}"
        caller.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(has_stopped_sending, 40)
        with caller.makefile("rb") as reply:
            assert b"[DONE]" in reply.read()[-100:]
    assert learned(gateway)["gpu"]["samples"] == 0


def test_what_was_learned_outlasts_a_reload_a_restart_and_an_outage(serve, simulated):
    server = simulated(time_scale=0.15, natural_tokens=(7, 7))
    gateway = serve(backends=[backend("gpu", server)])
    teach(gateway, stream=True)
    question = {"prompt": "A private question. " * 9, "tokens": 900}
    gateway.post("completions", **question)

    def known():
        found = learned(gateway)["gpu"]
        return found["samples"], found["profile"]["base_s"]

    before = known()
    gateway.reload(timeouts={"connect": "7s"})  # which needs new connections
    assert known() == before

    gateway.stop()
    assert "private" not in (gateway.folder / "farebox-data" / "learned.json").read_text()
    server.inject(Unhealthy())
    gateway.start(fresh=True)  # with another hash seed, as after a real restart
    assert known()[0] == 0
    server.clear_faults()
    gateway.wait_for_state("gpu", "ready")
    assert known() == before
    table = farebox("status", "--url", gateway.url).stdout
    row = gateway.row(gateway.post("completions", **question))
    assert (row["prediction"]["input_tokens"], row["prediction"]["output_tokens"]) == (row["input_tokens"], 7)

    (pasted,) = [
        yaml.safe_load(line.split(maxsplit=1)[1]) for line in table.splitlines() if "profile: {" in line
    ]
    assert float(pasted["profile"]["base_s"]) == pytest.approx(before[1], rel=1e-3)
    assert learned(gateway)["gpu"]["guessed"] == ["max_seqs", "chunk_tokens"]
    assert "# still guessed: max_seqs: 256, chunk_tokens: 2048" in table
    assert pasted["profile"].keys() >= {"kv_tokens", "offload_tokens"} and "max_seqs" not in pasted["profile"]
    gateway.reload(learn=False)
    unlearned = known()
    assert unlearned[0] == 0 and unlearned[1] != before[1]
    gateway.reload(backends=[backend("gpu", server, **pasted)])
    for _ in range(8):
        gateway.post("completions", stream=True, tokens=16, ignore_eos=True)
    assert known() == (0, float(pasted["profile"]["base_s"]))
    assert "base_s" not in learned(gateway)["gpu"]["guessed"]
