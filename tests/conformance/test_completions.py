import pytest

# The SDK deprecates this route, which vLLM still serves.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

COMPLETIONS = "/v1/completions"


def test_sdk_gets_the_same_text_streamed_and_whole(sdk, completion):
    whole = sdk.completions.create(**completion)
    assert whole.id.startswith("cmpl-")
    assert (whole.object, whole.choices[0].finish_reason) == ("text_completion", "length")
    *parts, last = sdk.completions.create(**completion, stream=True, stream_options={"include_usage": True})
    assert parts[0].choices[0].text, "there is no role chunk"
    assert "".join(part.choices[0].text for part in parts) == whole.choices[0].text
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_the_default_limit_is_sixteen_tokens(http, completion):
    del completion["max_tokens"]
    reply = http.post(COMPLETIONS, json=completion | {"ignore_eos": True}).json()
    assert reply["usage"]["completion_tokens"] == 16


def test_token_ids_are_counted_as_given(sdk, completion):
    assert sdk.completions.create(**completion | {"prompt": [100, 200, 300, 400]}).usage.prompt_tokens == 4


def test_a_list_of_prompts_sums_usage_and_keeps_order(sdk, completion):
    prompts = ["Monday, Tuesday,", "One, two, three, four, five,"]
    singles = [sdk.completions.create(**completion | {"prompt": prompt}) for prompt in prompts]
    both = sdk.completions.create(**completion | {"prompt": prompts})
    assert [choice.text for choice in both.choices] == [single.choices[0].text for single in singles]
    assert both.usage.total_tokens == sum(single.usage.total_tokens for single in singles)


def test_choice_index_is_prompt_times_n_plus_sample(chunks, completion):
    fields = {"prompt": [[100, 200], [300, 400, 500]], "n": 2, "temperature": 1, "ignore_eos": True}
    options = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    *content, last = chunks(COMPLETIONS, completion | fields | options)
    prompt_tokens = {chunk["choices"][0]["index"]: chunk["usage"]["prompt_tokens"] for chunk in content}
    assert prompt_tokens == {0: 2, 1: 2, 2: 3, 3: 3}
    assert sum(chunk["choices"][0]["finish_reason"] == "length" for chunk in content) == 4
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (5, 12)


def test_output_that_the_context_has_no_room_for_is_cut_short(http, completion, context_tokens):
    fields = {"prompt": [100] * (context_tokens - 2), "max_tokens": 50, "ignore_eos": True}
    reply = http.post(COMPLETIONS, json=completion | fields).json()
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (2, "length")


def test_embeddings_count_only_input(http, sdk, model):
    if http.post("/v1/embeddings", json={"model": model, "input": "bus"}).status_code == 404:
        pytest.skip("vLLM has this route only for a pooling model")
    packed = sdk.embeddings.create(model=model, input=["bus", "tram"])  # the SDK asks for base64
    plain = sdk.embeddings.create(model=model, input=["bus", "tram"], encoding_format="float")
    assert [row.index for row in packed.data] == [0, 1]
    assert packed.data[1].embedding == pytest.approx(plain.data[1].embedding, abs=1e-4)
    assert packed.data[0].embedding != packed.data[1].embedding
    assert packed.usage.total_tokens == packed.usage.prompt_tokens > 0
