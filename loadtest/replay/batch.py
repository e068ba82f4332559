"""Reading a file in the format of OpenAI's Batch API, a line at a time."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from backends.tables.sheet import ASIDE, NOT_TEXT
from gateway.dialects.routes import ROUTES
from loadtest.replay.item import Item
from policies.errors import InputError

_MAX_LINE_CHARS = 512 * 2**20
_OPENING_CHARS = 2**20
_OWN_KEY = re.compile(r'"custom_id"\s*:|"body"\s*:\s*\{')


class _Line(msgspec.Struct):
    custom_id: str | int
    url: str
    body: msgspec.Raw
    expected: Any = msgspec.UNSET


class _Body(msgspec.Struct):
    model: str | None = None


_decode_line = msgspec.json.Decoder(_Line).decode
_decode_body = msgspec.json.Decoder(_Body).decode


def is_batch(path: Path) -> bool:
    with _text_of(path) as text:
        return _OWN_KEY.search(text.read(_OPENING_CHARS)) is not None


def batch_items(path: Path) -> Iterator[Item]:
    with _text_of(path) as text:
        for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE_CHARS), ""), 1):
            # Joining files leaves their byte order marks inside.
            if (line := line.strip().lstrip("\ufeff")) and not ASIDE.match(line):
                yield _item(f"{path}:{number}", line)


@contextmanager
def _text_of(path: Path) -> Iterator[io.TextIOWrapper]:
    try:
        with path.open("rb") as file:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="surrogateescape")
    except OSError as error:
        raise InputError(f"{path}: the file cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: {NOT_TEXT}") from None


def _item(place: str, line: str) -> Item:
    try:
        request = _decode_line(line.encode())
    except UnicodeEncodeError:
        raise InputError(f"{place}: this is not UTF-8 text; save the file as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        form = "each line must be one JSON object with custom_id, url and body"
        raise InputError(f"{place}: the line is damaged ({error}); {form}") from None
    try:
        model = _decode_body(request.body).model
    except msgspec.DecodeError as error:
        raise InputError(f"{place}: `body` is not a request ({error})") from None
    url = request.url.strip()
    if (route := ROUTES.get(url) or ROUTES.get(f"/v1{url}")) is None:  # Azure's files have no /v1
        raise InputError(f"{place}: `url` must be one of {', '.join(ROUTES)}")
    return Item(
        id=str(request.custom_id),
        place=place,
        route=route,
        model=model,
        body=bytes(request.body),
        expected=request.expected,
    )
