"""What a gateway relies on in vLLM. Set FAREBOX_TEST_VLLM_URL to check a real, otherwise idle server.

Every test runs against the server itself, and again through `farebox serve` unless it is marked `direct`.
"""

import json
import os
import time
import uuid

import anthropic
import httpx
import openai
import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from backends.simulated import DEFAULT_PROFILE, SimulatedServer
from tests.e2e.harness import Gateway

TIMEOUT_S = 100


def pytest_configure(config):
    config.addinivalue_line("markers", "direct: needs a route that is not relayed, or a field a gateway owns")


@pytest.fixture(scope="session")
def api_key():
    return os.environ.get("FAREBOX_TEST_VLLM_KEY", "conformance")


def pytest_collection_modifyitems(items):
    items[:] = [
        item for item in items if not (item.get_closest_marker("direct") and "via-gateway" in item.name)
    ]


@pytest.fixture(scope="session")
def server_url():
    if url := os.environ.get("FAREBOX_TEST_VLLM_URL"):
        yield url.rstrip("/").removesuffix("/v1")
        return
    profile = replace(DEFAULT_PROFILE, max_seqs=4)
    with SimulatedServer(profile=profile, max_model_len=2048, time_scale=0.2) as server:
        yield server.url


@pytest.fixture(scope="session", params=["directly", "via-gateway"])
def base_url(request, server_url, api_key, tmp_path_factory):
    """The target, without `/v1`."""
    if request.param == "directly":
        yield server_url
        return
    backends = [{"name": "vllm", "url": server_url, "api_key": api_key, "usd_per_hour": 1}]
    with Gateway(tmp_path_factory.mktemp("gateway"), backends=backends, scrape_interval="1s") as gateway:
        gateway.wait_for_state("vllm", "ready")
        yield gateway.url


@pytest.fixture(scope="session")
def http(base_url, api_key):
    headers = {"authorization": f"Bearer {api_key}"}
    with httpx.Client(base_url=base_url, headers=headers, timeout=TIMEOUT_S, trust_env=False) as client:
        yield client


@pytest.fixture(scope="session")
def sdk(base_url, api_key):
    with openai.OpenAI(
        base_url=f"{base_url}/v1", api_key=api_key, max_retries=0, timeout=TIMEOUT_S
    ) as client:
        yield client


@pytest.fixture(scope="session")
def anthropic_sdk(base_url, api_key):
    # vLLM reads its key only as a bearer token, on this route too.
    with anthropic.Anthropic(
        base_url=base_url, auth_token=api_key, max_retries=0, timeout=TIMEOUT_S
    ) as client:
        yield client


@pytest.fixture(scope="session")
def model_card(http):
    return http.get("/v1/models").raise_for_status().json()["data"][0]


@pytest.fixture(scope="session")
def model(model_card):
    return model_card["id"]


@pytest.fixture(scope="session")
def context_tokens(model_card):
    return model_card["max_model_len"]


@pytest.fixture
def chat(model):
    """A greedy chat request that any model answers with exactly three tokens."""
    messages = [{"role": "user", "content": "Name the days of the week."}]
    return {"model": model, "messages": messages, "max_tokens": 3, "temperature": 0}


@pytest.fixture
def completion(model):
    return {"model": model, "prompt": "Monday, Tuesday,", "max_tokens": 3, "temperature": 0}


@pytest.fixture
def unseen_messages():
    """Longer than a cache block of any size, and in no cache yet."""
    return [{"role": "user", "content": f"{uuid.uuid4()} " + "The bus is late. " * 64}]


@pytest.fixture
def events(http):
    """Streams a request and returns its events as (name, data), with JSON decoded."""

    def stream(path, body):
        response = http.post(path, json={**body, "stream": True})
        assert response.status_code == 200
        assert response.headers["content-type"].startswith("text/event-stream")
        assert response.text.endswith("\n\n")
        found = []
        for block in response.text.split("\n\n"):
            fields = dict(line.split(": ", 1) for line in block.split("\n") if line and line[0] != ":")
            if data := fields.get("data"):
                found.append((fields.get("event"), data if data == "[DONE]" else json.loads(data)))
        return found

    return stream


@pytest.fixture
def chunks(events):
    """Streams a chat or completion request and returns the chunks before its `[DONE]`."""

    def stream(path, body):
        *found, last = events(path, body)
        assert last == (None, "[DONE]")
        assert {name for name, _ in found} == {None}
        return [data for _, data in found]

    return stream


class Scrape:
    def __init__(self, text):
        self.samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]

    def series(self, name):
        return [sample for sample in self.samples if sample.name == name]

    def total(self, name, **labels):
        found = [each.value for each in self.series(f"vllm:{name}") if labels.items() <= each.labels.items()]
        assert found, f"no series {name} with {labels}"
        return sum(found)


@pytest.fixture
def scrape_when(http):
    """Scrapes until the named totals have the given values, and `until` holds."""

    def scrape(until=lambda found: True, **wanted):
        deadline = time.monotonic() + 30
        while True:
            found = Scrape(http.get("/metrics").raise_for_status().text)
            totals = {name: found.total(name) for name in wanted}
            if totals == wanted and until(found):
                return found
            assert time.monotonic() < deadline, f"gave up waiting, with {totals}"
            time.sleep(0.02)

    return scrape


@pytest.fixture
def idle_scrape(scrape_when):
    return lambda: scrape_when(num_requests_running=0, num_requests_waiting=0)
