import json

import pytest

from loadtest.replay.middleware import NaturalTokens
from tests.loadtest.replay.samples import write_trace

LEFT = {"type": "http.disconnect"}


def test_hidden_lengths_are_kept_though_no_limit_is_sent(replay):
    done = replay(write_trace((0, 100, 7), (0, 100, 300)), "--hide-lengths", "--concurrency", "1")
    assert [each.output_tokens for each in done.results.values()] == [7, 300]
    assert [(body["max_tokens"], body.get("ignore_eos")) for body in done.sent] == [(None, None)] * 2


def test_a_server_that_does_not_know_the_field_stops_the_run_before_it_starts(replay, server):
    server.configure(generic=True, strict_fields=True)
    done = replay(write_trace((0, 100, 7)), "--hide-lengths")
    assert (done.code, done.sent) == (2, [])
    assert "--middleware loadtest.replay.middleware.NaturalTokens" in done.err


async def through_middleware(*parts, path="/v1/chat/completions", is_whole=True):
    """The headers that the app gets, and what it reads until the caller leaves."""
    messages = [{"type": "http.request", "body": part, "more_body": True} for part in parts]
    messages[-1]["more_body"] = not is_whole
    unread, seen = iter([*messages, LEFT]), []

    async def receive():
        return next(unread)

    async def app(scope, receive, send):
        seen.append(dict(scope["headers"]))
        while seen[-1] != LEFT:
            seen.append(await receive())

    headers = [(b"content-length", b"%d" % sum(map(len, parts))), (b"x-request-id", b"r")]
    await NaturalTokens(app)({"type": "http", "path": path, "headers": headers}, receive, None)
    return seen


@pytest.mark.parametrize(
    ("limits", "expected"),
    [({}, 9), ({"max_tokens": None}, 9), ({"max_tokens": 20}, 9), ({"max_completion_tokens": 4}, 4)],
)
async def test_the_middleware_ends_an_answer_at_its_natural_length_or_its_limit(limits, expected):
    body = json.dumps({"prompt": '"natural_tokens": 1', "natural_tokens": 9, **limits}).encode()
    headers, message, last = await through_middleware(body[:10], body[10:])
    fields = json.loads(message["body"])
    assert fields == {"prompt": '"natural_tokens": 1', "max_tokens": expected, "ignore_eos": True}
    assert headers == {b"content-length": b"%d" % len(message["body"]), b"x-request-id": b"r"}
    assert last == LEFT


@pytest.mark.parametrize(
    "body", [b'{"max_tokens": 5}', b'{"natural_tokens": ', b'["natural_tokens"]', b'{"natural_tokens": "9"}']
)
async def test_the_middleware_leaves_other_bodies_as_they_came(body):
    _, message, _ = await through_middleware(body)
    assert message["body"] == body


async def test_the_middleware_drops_a_request_whose_caller_left_midway():
    assert await through_middleware(b'{"natural_', is_whole=False) == []
