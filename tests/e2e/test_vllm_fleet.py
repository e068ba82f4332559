"""An application that changes only its `base_url`, over two vLLM servers with different prices.

Set FAREBOX_TEST_VLLM_FLEET to two comma-separated URLs to run it on real servers that serve the same model
and are otherwise idle. Without it the servers are simulated.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import httpx
import openai
import pytest
from msgspec.structs import replace

from backends.metrics import parse_scrape
from backends.simulated import DEFAULT_PROFILE
from tests.e2e.harness import eventually

KEY = os.environ.get("FAREBOX_TEST_VLLM_KEY", "unused")
TOPICS = ("buses", "ferries", "trams", "bicycles", "trains", "bridges")


@pytest.fixture
def urls(simulated):
    if given := os.environ.get("FAREBOX_TEST_VLLM_FLEET"):
        return given.split(",")
    profile = replace(DEFAULT_PROFILE, max_seqs=4)
    return [simulated(profile=profile, time_scale=5).url for _ in range(2)]


def application(base_url):
    client = openai.OpenAI(base_url=base_url, api_key=KEY, max_retries=0)
    common = {"model": client.models.list().data[0].id, "temperature": 0}

    def ask(number):
        time.sleep(0.1 * number)  # faster than one server can answer, so that its queue grows
        question = f"Tell me about {TOPICS[number % len(TOPICS)]}."
        messages = [{"role": "user", "content": question}]
        way = number // len(TOPICS)
        if way == 0:
            return (
                client.chat.completions.create(messages=messages, max_tokens=24, **common)
                .choices[0]
                .message.content
            )
        if way == 1:
            chunks = client.chat.completions.create(messages=messages, max_tokens=24, stream=True, **common)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        if way == 2:
            return client.completions.create(prompt=question, max_tokens=24, **common).choices[0].text
        return client.responses.create(input=question, max_output_tokens=24, **common).output_text

    with ThreadPoolExecutor(24) as callers:
        return list(callers.map(ask, range(24)))


def counters(url):
    scrape = parse_scrape(httpx.get(f"{url}/metrics", trust_env=False).content)
    return scrape.prompt_tokens_total, scrape.generation_tokens_total


@pytest.mark.timeout(600)
def test_the_same_answers_and_a_report_that_matches_vllm_s_own_counters(urls, serve):
    expected = application(f"{urls[0]}/v1")
    prices = {"cheap": 2.0, "dear": 3.0}
    backends = [
        {"name": name, "url": url, "api_key": KEY, "usd_per_hour": usd}
        for (name, usd), url in zip(prices.items(), urls, strict=True)
    ]
    gateway = serve(backends=backends, scrape_interval="0.5s", probe_interval="2s")
    for name in prices:
        gateway.wait_for_state(name, "ready")
    before = [counters(url) for url in urls]

    assert application(f"{gateway.url}/v1") == expected

    gateway.stop()
    report = gateway.run("report", "--by", "backend")
    rows = {row["backend"]: row for row in report["rows"]}
    assert rows.keys() == prices.keys(), "the cheap server's queue did not spill"
    assert gateway.run("requests")[0]["backend"] == "cheap"
    for name, url, (inputs, outputs) in zip(prices, urls, before, strict=True):
        total = (inputs + rows[name]["input_tokens"], outputs + rows[name]["output_tokens"])
        eventually(lambda url=url, total=total: counters(url) == total)
    assert rows["cheap"]["requests"] + rows["dear"]["requests"] == 24
    spent = [row["cost_usd"] for row in rows.values()] + list(report["overhead_usd"].values())
    assert sum(map(Decimal, spent)) == Decimal(report["total_usd"])
    assert report["bypass"] == []
