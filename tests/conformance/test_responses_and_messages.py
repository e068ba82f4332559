from itertools import groupby

import anthropic
import openai
import pytest


@pytest.fixture
def responses(chat):
    return {
        "model": chat["model"],
        "input": chat["messages"][0]["content"],
        "max_output_tokens": 3,
        "temperature": 0,
    }


@pytest.fixture
def messages(chat):
    return {"model": chat["model"], "messages": chat["messages"], "max_tokens": 3}


def names(stream):
    assert all(name == data["type"] for name, data in stream)
    return [name for name, _ in groupby(name for name, _ in stream)]


def test_a_response_is_the_chat_answer_in_another_shape(sdk, chat, responses):
    expected = sdk.chat.completions.create(**chat)
    reply = sdk.responses.create(**responses)
    assert reply.id.startswith("resp_")
    assert reply.output_text == expected.choices[0].message.content
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (expected.usage.prompt_tokens, 3)


def test_a_response_stream_ends_with_completed_even_when_cut_short(events, responses):
    stream = events("/v1/responses", responses)
    assert [name.removeprefix("response.") for name in names(stream)] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert [data["sequence_number"] for _, data in stream] == list(range(len(stream)))
    assert stream[0][1]["response"]["usage"] is None
    final = stream[-1][1]["response"]
    assert (final["status"], final["usage"]["output_tokens"]) == ("incomplete", 3)


def test_sdk_assembles_a_streamed_response(sdk, responses):
    with sdk.responses.stream(**responses) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        assert stream.get_final_response().output_text == text != ""


def test_responses_are_not_stored(sdk, responses):
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk.responses.create(**responses, background=True)
    assert refusal.value.param == "background"


@pytest.mark.direct
def test_a_previous_response_is_never_found(sdk, responses):
    with pytest.raises(openai.NotFoundError):
        sdk.responses.create(**responses, previous_response_id=sdk.responses.create(**responses).id)


@pytest.mark.direct
def test_a_response_id_ignores_the_request_id_header(http, responses):
    reply = http.post("/v1/responses", json=responses, headers={"x-request-id": "from-header"}).json()
    assert "from-header" not in reply["id"]


def test_neither_route_takes_several_samples(http, responses, messages):
    for path, body in (("/v1/responses", responses), ("/v1/messages", messages | {"temperature": 0})):
        assert http.post(path, json=body | {"n": 2}).json()["usage"]["output_tokens"] == 3


def test_cache_salt_isolates_the_cached_tokens_of_a_response(sdk, responses, unseen_messages):
    def usage(salt):
        body = responses | {"input": unseen_messages, "max_output_tokens": 1}
        return sdk.responses.create(**body, extra_body={"cache_salt": salt}).usage

    cold, warm, other = usage("one"), usage("one"), usage("two")
    assert cold.input_tokens_details.cached_tokens == other.input_tokens_details.cached_tokens == 0
    assert 0 < warm.input_tokens_details.cached_tokens < warm.input_tokens == cold.input_tokens


def test_a_message_is_the_chat_answer_in_another_shape(sdk, anthropic_sdk, chat, messages):
    expected = sdk.chat.completions.create(**chat)
    reply = anthropic_sdk.messages.create(**messages, extra_body={"temperature": 0})
    assert (reply.type, reply.role, reply.stop_reason) == ("message", "assistant", "max_tokens")
    assert reply.content[0].text == expected.choices[0].message.content
    usage = reply.usage
    cache_tokens = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    assert (usage.input_tokens + cache_tokens, usage.output_tokens) == (expected.usage.prompt_tokens, 3)


def test_a_message_stream_has_usage_at_both_ends(events, messages):
    stream = events("/v1/messages", messages | {"temperature": 0})
    assert names(stream) == [
        *("message_start", "content_block_start", "content_block_delta"),
        *("content_block_stop", "message_delta", "message_stop"),
    ]
    opening, closing = stream[0][1]["message"]["usage"], stream[-2][1]["usage"]
    assert (opening["output_tokens"], closing["output_tokens"]) == (0, 3)
    assert opening["input_tokens"] == sum(count for key, count in closing.items() if "input" in key)


def test_sdk_assembles_a_streamed_message(anthropic_sdk, messages):
    with anthropic_sdk.messages.stream(
        **messages, system="Be brief.", extra_body={"temperature": 0}
    ) as stream:
        text = "".join(stream.text_stream)
        final = stream.get_final_message()
    assert final.content[0].text == text != ""
    assert final.usage.output_tokens == 3


def test_messages_errors_have_anthropics_shape(anthropic_sdk, messages):
    with pytest.raises(anthropic.NotFoundError) as refusal:
        anthropic_sdk.messages.create(**messages | {"model": "no-such-model"})
    assert refusal.value.body["type"] == "error"
    assert "no-such-model" in refusal.value.body["error"]["message"]
