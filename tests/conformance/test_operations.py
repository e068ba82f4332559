"""Probes, metrics and connections."""

import json
import socket
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

pytestmark = pytest.mark.direct

CHAT = "/v1/chat/completions"
GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
COUNTERS = (
    "prompt_tokens",
    "generation_tokens",
    "prefix_cache_hits",
    "prefix_cache_queries",
    "num_preemptions",
)
FIRST_BUCKETS = {
    "time_to_first_token_seconds": "0.001",
    "inter_token_latency_seconds": "0.01",
    "request_time_per_output_token_seconds": "0.01",
    "request_queue_time_seconds": "0.3",
    "request_prefill_time_seconds": "0.3",
    "request_decode_time_seconds": "0.3",
    "request_inference_time_seconds": "0.3",
    "e2e_request_latency_seconds": "0.3",
    "request_prefill_kv_computed_tokens": "1.0",
    "request_prompt_tokens": "1.0",
    "request_generation_tokens": "1.0",
    "iteration_tokens_total": "1.0",
}


@pytest.fixture
def long_chat(chat):
    return chat | {"max_tokens": 1500, "ignore_eos": True}


@pytest.fixture
def connect(base_url):
    url = urlsplit(base_url)
    if url.scheme != "http":
        pytest.skip("needs a plain socket")
    return lambda: socket.create_connection((url.hostname, url.port or 80), timeout=30)


def test_models_name_their_context_length(sdk, model):
    card = sdk.models.list().data[0]
    assert (card.id, card.object, card.owned_by) == (model, "model", "vllm")
    assert card.max_model_len > 0


def test_health_is_an_empty_200(http):
    response = http.get("/health")
    assert (response.status_code, response.content) == (200, b"")


def test_version_is_a_number(http):
    assert http.get("/version").json()["version"].split(".")[1].isdecimal()


def test_tokenize_agrees_with_usage(http, chat, completion, context_tokens):
    for path, body, field in ((CHAT, chat, "messages"), ("/v1/completions", completion, "prompt")):
        counted = http.post("/tokenize", json={"model": body["model"], field: body[field]}).json()
        usage = http.post(path, json=body).json()["usage"]
        assert counted["count"] == len(counted["tokens"]) == usage["prompt_tokens"]
        assert counted["max_model_len"] == context_tokens


def test_metrics_have_the_names_and_labels_that_a_scraper_reads(idle_scrape, model):
    scrape = idle_scrape()
    for name in (
        *GAUGES,
        *(f"{name}_total" for name in COUNTERS),
        *(f"{name}_sum" for name in FIRST_BUCKETS),
    ):
        assert scrape.series(f"vllm:{name}")[0].labels == {"engine": "0", "model_name": model}, name
    for name, first in FIRST_BUCKETS.items():
        buckets = scrape.series(f"vllm:{name}_bucket")
        assert (buckets[0].labels["le"], buckets[-1].labels["le"]) == (first, "+Inf")
        assert scrape.total(f"{name}_bucket", le="+Inf") == scrape.total(f"{name}_count")
    assert scrape.total("kv_cache_usage_perc") == 0
    assert 0 < scrape.series("process_start_time_seconds")[0].value <= time.time()


def test_cache_config_gives_the_kv_capacity(idle_scrape):
    configs = idle_scrape().series("vllm:cache_config_info")
    labels = configs[0].labels
    assert "model_name" not in labels
    total_tokens = int(labels["block_size"]) * int(labels["num_gpu_blocks"])
    assert total_tokens == int(labels["kv_cache_size_tokens"]) * len(configs)


def test_counters_count_the_prompt_once_for_each_sample(http, idle_scrape, chat):
    before = idle_scrape()
    usage = http.post(CHAT, json=chat | {"n": 2, "temperature": 1, "ignore_eos": True}).json()["usage"]
    after = idle_scrape()
    expected = {
        "prompt_tokens_total": 2 * usage["prompt_tokens"],
        "generation_tokens_total": 6,
        "request_success_total": 2,
        "request_generation_tokens_sum": 6,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 4,
        "request_prefill_time_seconds_count": 2,
    }
    assert {name: after.total(name) - before.total(name) for name in expected} == expected


def test_cache_hits_are_whole_blocks_and_part_of_the_prompt_counter(http, idle_scrape, chat, unseen_messages):
    body = chat | {"messages": unseen_messages, "max_tokens": 1}
    http.post(CHAT, json=body).raise_for_status()
    before = idle_scrape()
    prompt_tokens = http.post(CHAT, json=body).json()["usage"]["prompt_tokens"]
    after = idle_scrape()

    def change(name, **labels):
        return after.total(name, **labels) - before.total(name, **labels)

    block_tokens = int(after.series("vllm:cache_config_info")[0].labels["block_size"])
    cached = (prompt_tokens - 1) // block_tokens * block_tokens
    assert change("prompt_tokens_total") == change("prefix_cache_queries_total") == prompt_tokens
    assert change("prefix_cache_hits_total") == change("prompt_tokens_cached_total") == cached > 0
    assert change("prompt_tokens_by_source_total", source="local_compute") == prompt_tokens - cached
    assert change("request_prefill_kv_computed_tokens_sum") == prompt_tokens - cached
    assert change("iteration_tokens_total_sum") == prompt_tokens - cached + 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_the_work_and_counts_no_finish(
    connect, api_key, scrape_when, idle_scrape, long_chat, stream
):
    before = idle_scrape()
    body = json.dumps(long_chat | {"stream": stream})
    head = f"POST {CHAT} HTTP/1.1\r\nhost: vllm\r\nauthorization: Bearer {api_key}\r\n"
    with connect() as connection:
        connection.sendall(
            f"{head}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert 0 < scrape_when(num_requests_running=1).total("kv_cache_usage_perc") <= 1
    after = idle_scrape()
    assert after.total("generation_tokens_total") - before.total("generation_tokens_total") < 1500
    for name in ("request_success_total", "e2e_request_latency_seconds_count"):
        assert after.total(name) == before.total(name)


def test_a_queued_stream_has_its_200_before_it_is_scheduled(http, scrape_when, idle_scrape, long_chat):
    idle_scrape()
    with ExitStack() as streams:
        opened = 0
        while not (scrape := scrape_when()).total("num_requests_waiting"):
            if opened >= 16:
                pytest.skip("needs a server started with --max-num-seqs under 16")
            response = streams.enter_context(http.stream("POST", CHAT, json=long_chat | {"stream": True}))
            assert response.status_code == 200
            opened += 1
            scrape_when(until=lambda found, opened=opened: sum(map(found.total, GAUGES[:2])) == opened)
        assert scrape.total("num_requests_running") == opened - 1
    idle_scrape()


def test_an_idle_connection_is_closed_after_five_seconds(connect):
    with connect() as connection:
        sent_s = time.monotonic()
        connection.sendall(b"GET /health HTTP/1.1\r\nhost: vllm\r\n\r\n")
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        assert connection.recv(4096) == b""
        assert time.monotonic() - sent_s > 4.9
