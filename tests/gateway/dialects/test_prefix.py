import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.dialects.prefix import prompt_prefix
from gateway.dialects.routes import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES
from policies.conversations import Conversations
from tests.gateway.dialects.test_request import parse
from tests.policies.fleets import gpu

TEXT = "abc " * 1000


def said(content):
    return {"role": "user", "content": content}


def image(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def prefix(route=CHAT, salt="salt", served="m", tokens=1000, **fields):
    return prompt_prefix(parse(route, **{"messages": [said(TEXT)], **fields}), salt, served, tokens)


def shared_tokens(first, second):
    blocks = sum(a == b for a, b in zip(first.hashes, second.hashes, strict=False))
    return second.ends[blocks - 1] * second.tokens_per_unit if blocks else 0


def test_hashes_are_the_same_in_every_process_and_release_because_gateways_exchange_them():
    assert prefix().hashes[:2] == [692103836, 1493582097]


@given(st.integers(970, 1030), st.sampled_from(["more", [image("A" * 5000)]]))
def test_a_later_turn_has_all_the_blocks_of_an_earlier_one(length, next_content):
    earlier = prefix(MESSAGES, system="Be brief.", messages=[said("x" * length)]).hashes
    later = prefix(MESSAGES, system="Be brief.", messages=[said("x" * length), said(next_content)]).hashes
    assert later[: len(earlier)] == earlier


@pytest.mark.parametrize(
    "change", [{"salt": "other"}, {"served": "other"}, {"cache_salt": "mine"}, {"tools": [{"name": "f"}]}]
)
def test_what_divides_a_backend_s_cache_divides_the_hashes(change):
    assert set(prefix().hashes).isdisjoint(prefix(**change).hashes)


def test_a_shared_cache_takes_no_salt_from_the_caller():
    assert prefix(salt=None, cache_salt="mine", temperature=1).hashes == prefix(salt=None).hashes


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"messages": [said("short")]}),
        (CHAT, {"prompt_logprobs": 1}),
        (EMBEDDINGS, {"input": TEXT}),
        (COMPLETIONS, {"prompt": [TEXT, TEXT]}),
    ],
)
def test_some_requests_have_no_prefix(route, fields):
    assert prefix(route, **fields) is None


@pytest.mark.parametrize("prompt", [TEXT * 100, list(range(50_000))], ids=["text", "token ids"])
def test_a_long_prompt_has_few_blocks_and_they_cover_nearly_all_of_it(prompt):
    found = prefix(COMPLETIONS, prompt=prompt, tokens=100_000)
    assert len(found.hashes) < 200
    assert 94_000 < shared_tokens(found, found) <= 100_000


def test_an_image_counts_as_its_tokens_and_not_as_its_bytes():
    def asking(data, question):
        return prefix(messages=[said([{"text": TEXT}, image(data), {"text": question * 1000}])], tokens=3024)

    first = asking("A" * 10**6, "why ")
    assert shared_tokens(first, asking("A" * 10**6, "how ")) == pytest.approx(2024, abs=150)
    assert shared_tokens(first, asking("B" * 10**6, "why ")) == pytest.approx(1000, abs=150)


def test_hashing_stops_past_any_context():
    assert len(prefix(messages=[said([image("")] * 5000)]).hashes) < 300


@pytest.mark.parametrize("length", [*range(16_260, 16_400, 10), 40_000])
def test_an_image_is_found_wherever_it_falls(length):
    def asking(filling):
        data = "A" * 10_000 + filling * 10_000 + "A" * 10_000  # only its ends are sampled
        return prefix(messages=[said([{"text": "x" * length}, image(data), {"text": TEXT}])])

    assert asking("B").hashes == asking("C").hashes


def continues(first, second):
    """Whether the second starts from the backend of the first."""
    conversations, home = Conversations(), gpu()
    conversations.place(conversations.resume(first, "m", 0.0), first, home)
    return conversations.resume(second, "m", 1.0).home is home


def rewritten(text, **fields):
    return prefix(messages=[said(text * 4000)], tokens=4000, **fields)


def test_a_cache_key_joins_turns_that_share_no_text_but_never_two_tenants():
    first = rewritten("abc ", prompt_cache_key="k")
    assert continues(first, rewritten("xyz ", prompt_cache_key="k"))
    assert not continues(first, rewritten("xyz ", prompt_cache_key="other"))
    assert not continues(first, rewritten("abc ", prompt_cache_key="k", salt="another tenant's"))


@pytest.mark.parametrize("key", [None, "", 7, ["k"], {"k": 1}])
def test_only_text_is_a_cache_key(key):
    assert prefix(prompt_cache_key=key).cache_key is None
