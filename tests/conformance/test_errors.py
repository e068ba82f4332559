import httpx
import openai
import pytest

CHAT = "/v1/chat/completions"
JSON = {"content-type": "application/json"}
BAD_SCHEMA = {"type": "nonsense"}

REFUSED_CHATS = [
    ({"temperature": -1}, "BadRequestError", "temperature"),
    ({"max_tokens": 0}, "BadRequestError", "max_tokens"),
    ({"max_tokens": 10**8}, "BadRequestError", "max_tokens"),
    ({"max_completion_tokens": 10**8}, "BadRequestError", "max_completion_tokens"),
    ({"min_tokens": 4}, "BadRequestError", None),
    ({"n": 0}, "BadRequestError", None),
    ({"n": 2}, "BadRequestError", None),  # at temperature 0
    ({"n": 20_000, "temperature": 1}, "BadRequestError", None),
    ({"messages": []}, "BadRequestError", None),
    ({"stream_options": {"include_usage": True}}, "BadRequestError", "stream_options"),
    ({"max_tokens": "many"}, "Bad Request", "body.max_tokens"),
    ({"max_tokens": 2.5}, "Bad Request", "body.max_tokens"),
    ({"stream": "perhaps"}, "Bad Request", "body.stream"),
    ({"messages": "hello"}, "Bad Request", "body.messages"),
]


def error_of(response, status=400):
    assert response.status_code == status
    assert response.headers["content-type"].startswith("application/json")
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["message"]
    return error


@pytest.mark.parametrize("fields", [fields for fields, _, _ in REFUSED_CHATS], ids=str)
def test_sdk_raises_for_a_bad_request(sdk, chat, fields):
    with pytest.raises(openai.BadRequestError):
        sdk.chat.completions.create(**chat, extra_body=fields)


@pytest.mark.direct
@pytest.mark.parametrize(
    ("fields", "kind", "param"),
    [
        *REFUSED_CHATS,
        ({"cache_salt": ""}, "BadRequestError", "cache_salt"),
        ({"chat_template": "{{ 1 }}"}, "BadRequestError", None),
    ],
    ids=str,
)
def test_vllms_errors_have_an_integer_code_and_name_the_field(http, chat, fields, kind, param):
    error = error_of(http.post(CHAT, json=chat | fields))
    assert (error["code"], error["type"], error["param"]) == (400, kind, param)


@pytest.mark.parametrize("body", [b'{"model": ', b"[]", b"", b"{}"])
def test_a_body_that_is_no_request_is_a_400(http, body):
    error_of(http.post(CHAT, content=body, headers=JSON))


@pytest.mark.parametrize("prompt", ["", [], None, [-1]], ids=repr)
def test_a_completion_needs_a_prompt(http, completion, prompt):
    error_of(http.post("/v1/completions", json=completion | {"prompt": prompt}))


def test_an_unknown_model_is_a_404(http, chat):
    error = error_of(http.post(CHAT, json=chat | {"model": "no-such-model"}), 404)
    assert error["param"] == "model"
    assert "no-such-model" in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_over_the_context_is_a_plain_400(http, chat, context_tokens, stream):
    messages = [{"role": "user", "content": "fare " * 2 * context_tokens}]
    error = error_of(http.post(CHAT, json=chat | {"messages": messages, "stream": stream}))
    assert str(context_tokens) in error["message"]


@pytest.mark.direct
def test_the_context_error_names_input_tokens(http, completion, context_tokens):
    error = error_of(http.post("/v1/completions", json=completion | {"prompt": [100] * (context_tokens + 1)}))
    assert error["param"] == "input_tokens"
    assert "maximum context length" in error["message"]


def test_a_prompt_that_fills_the_context_is_a_400(http, completion, context_tokens):
    error_of(http.post("/v1/completions", json=completion | {"prompt": [100] * context_tokens}))


def test_a_token_outside_the_vocabulary_is_a_400(http, completion):
    error_of(http.post("/v1/completions", json=completion | {"prompt": [99_999_999]}))


@pytest.mark.direct
def test_a_streams_400_can_come_after_its_200(chunks, chat, completion):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": BAD_SCHEMA}}
    for path, body in (
        ("/v1/completions", completion | {"prompt": [99_999_999]}),
        (CHAT, chat | {"response_format": response_format}),
    ):
        [event] = chunks(path, body)
        assert (event["error"]["code"], event["error"]["type"]) == (400, "BadRequestError")


@pytest.mark.direct
def test_a_message_stream_calls_the_callers_mistake_an_internal_error(events, chat):
    body = chat | {"output_config": {"format": {"type": "json_schema", "schema": BAD_SCHEMA}}}
    [(name, event)] = events("/v1/messages", body)
    assert (name, event["type"], event["error"]["type"]) == ("error", "error", "internal_error")


@pytest.mark.direct
def test_a_response_stream_breaks_off_at_the_callers_mistake(http, model):
    text = {"format": {"type": "json_schema", "name": "x", "schema": BAD_SCHEMA}}
    body = {"model": model, "input": "Hi", "max_output_tokens": 2, "text": text, "stream": True}
    lines = []
    with (
        http.stream("POST", "/v1/responses", json=body) as response,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        lines.extend(response.iter_lines())
    assert response.status_code == 200
    assert [line for line in lines if line.startswith("event")] == [
        "event: response.created",
        "event: response.in_progress",
    ]


@pytest.mark.direct
def test_a_malformed_message_gets_openais_error_shape(http, chat):
    del chat["max_tokens"]
    assert error_of(http.post("/v1/messages", json=chat))["param"] == "body.max_tokens"


@pytest.mark.direct
def test_the_content_type_must_be_json(http):
    response = http.post(CHAT, content=b"{}", headers={"content-type": "text/plain"})
    assert error_of(response)["type"] == "Bad Request"


@pytest.mark.direct
def test_wrong_routes_and_methods_get_a_detail(http):
    unknown, wrong_method = http.get("/v1/nothing"), http.get(CHAT)
    assert (unknown.status_code, unknown.json()) == (404, {"detail": "Not Found"})
    assert (wrong_method.status_code, wrong_method.json()) == (405, {"detail": "Method Not Allowed"})
