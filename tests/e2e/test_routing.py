"""Policies, prefix awareness, the operator's rules, and aliases of several models."""

from contextlib import ExitStack

import pytest

from backends.simulated import SimulatedServer, Stall, Unhealthy
from tests.e2e.harness import MODEL, Gateway, backend, eventually

STRICT = {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": {"type": "object"}}}
THINKING = {"enable_thinking": True}
TOOLS = [{"type": "function", "function": {"name": "look"}}]


def said(content):
    return {"role": "user", "content": content}


def test_each_baseline_policy_routes_live_traffic(serve, simulated):
    cheap, dear = simulated(), simulated()
    gateway = serve(backends=[backend("cheap", cheap, 1), backend("dear", dear, 100)], spill_at_requests=3)

    def spread(policy, streams):
        gateway.reload(policy=policy)
        assert gateway.status()["policy"] == policy
        for server in (cheap, dear):
            server.inject(Stall(2))
        with ExitStack() as running:
            replies = [running.enter_context(gateway.open_stream("completions")) for _ in range(streams)]
        for server in (cheap, dear):
            server.clear_faults()
        gateway.wait_until_idle()
        return [reply.headers["x-farebox-backend"] for reply in replies]

    assert spread("round-robin", 4) in (["cheap", "dear"] * 2, ["dear", "cheap"] * 2)
    assert spread("cheapest-first", 5) == ["cheap"] * 3 + ["dear"] * 2
    assert spread("least-requests", 6).count("dear") == 3
    for policy in ("least-tokens", "queue-kv-prefix"):
        assert set(spread(policy, 6)) == {"cheap", "dear"}
    assert len({gateway.went_to(messages=[said("the same " * 800)]) for _ in range(8)}) == 1


def test_conversations_spread_out_and_their_later_turns_stay(serve, simulated):
    servers = [simulated(prompt_tokens_details=True) for _ in range(3)]
    gateway = serve(backends=[backend(f"b{n}", server) for n, server in enumerate(servers)], learn=False)
    conversations, homes = [[] for _ in range(16)], [set() for _ in range(16)]
    for turn in range(3):
        for number, (messages, home) in enumerate(zip(conversations, homes, strict=True)):
            messages.append(said(f"{number:02}{turn} " * 600))
            reply = gateway.post("chat/completions", messages=messages)
            messages.append(reply.json()["choices"][0]["message"])
            home.add(reply.headers["x-farebox-backend"])
    assert [len(home) for home in homes] == [1] * 16
    assert len(set.union(*homes)) > 1
    row = gateway.row(reply)
    assert row["predicted_cached_tokens"] == pytest.approx(row["cached_tokens"], rel=0.25)
    assert row["cached_tokens"] > 1000
    assert all(each["learned"]["prefix_trust"] > 0.8 for each in gateway.backends().values())


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ExitStack() as running:
        cheap, dear, moe = (
            running.enter_context(SimulatedServer(time_scale=0, models=[model], max_model_len=tokens))
            for model, tokens in ((MODEL, 8000), (MODEL, 8000), ("moe", 30_000))
        )
        gateway = Gateway(
            tmp_path_factory.mktemp("rules"),
            learn=False,
            backends=[backend("cheap", cheap, 1), backend("dear", dear, 100), backend("moe", moe, 10)],
            rules=[
                {"when": {"features": ["strict-json-schema", "thinking"]}, "never": ["cheap"]},
                {"when": {"features": ["tools"]}, "avoid": ["cheap"]},
                {"when": {"route": "responses", "class": "prefill-heavy", "model": MODEL}, "only": "dear"},
                {"when": {"route": "embeddings", "min_input_tokens": 100}, "never": ["cheap", "dear"]},
            ],
            aliases={
                "either": ["moe", MODEL],
                "by-size": [
                    {"model": MODEL, "when": {"max_input_tokens": 999}},
                    {"model": "moe", "when": {"min_input_tokens": 1000, "route": "chat"}},
                ],
            },
        )
        yield running.enter_context(gateway), dear


def test_rules_bar_and_avoid_backends(fleet):
    gateway, dear = fleet
    both = {"response_format": STRICT, "chat_template_kwargs": THINKING}
    assert (
        gateway.went_to(response_format=STRICT) == gateway.went_to(chat_template_kwargs=THINKING) == "cheap"
    )
    assert gateway.went_to(**both) == gateway.went_to(tools=TOOLS) == "dear"
    assert [gateway.went_to("responses", input=text) for text in ("Hi.", "abc " * 3000)] == ["cheap", "dear"]
    passed_over = gateway.row(gateway.post("chat/completions", **both))["routing"][0]["passed_over"]
    assert passed_over == [{"backend": "cheap", "reason": "barred by a rule"}]
    refused = gateway.post("embeddings", input="abc " * 500)
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "barred_by_rule")

    dear.inject(Unhealthy())
    gateway.wait_for_state("dear", "unhealthy")
    try:
        assert gateway.went_to(tools=TOOLS) == "cheap"
        assert gateway.post("chat/completions", **both).status_code == 503  # waiting may help here
    finally:
        dear.clear_faults()
        eventually(lambda: gateway.backends()["dear"]["state"] == "ready")


@pytest.mark.parametrize(
    ("name", "fields", "model"),
    [
        ("either", {}, MODEL),
        ("either", {"tools": TOOLS}, "moe"),
        (MODEL, {"tools": TOOLS}, MODEL),
        ("either", {"messages": [said("abc " * 12_000)]}, "moe"),
        ("by-size", {"tools": TOOLS}, MODEL),
        ("by-size", {"messages": [said("abc " * 2000)]}, "moe"),
    ],
)
def test_an_alias_of_several_models_is_answered_by_the_best_that_fits(fleet, name, fields, model):
    reply = fleet[0].post("chat/completions", model=name, **fields)
    assert reply.json()["model"] == fleet[0].row(reply)["model"] == model


def test_an_alias_is_listed_and_refuses_what_none_of_its_models_takes(fleet):
    gateway, _ = fleet
    listed = {model.id: model.max_model_len for model in gateway.openai().models.list()}
    assert listed == {"by-size": 30_000, "either": 30_000, "moe": 30_000, MODEL: 8000}
    refused = gateway.post("completions", model="by-size", prompt="abc " * 2000)
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "barred_by_rule")
