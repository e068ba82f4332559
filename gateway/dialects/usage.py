"""Token counts as the three APIs report them."""

import json
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

_MAX_BELIEVABLE_TOKENS = 2**31 - 1

T = TypeVar("T")


class Usage(Struct, gc=False):
    input_tokens: int  # cached ones included
    output_tokens: int
    cached_tokens: int | None = None  # None if unreported
    estimated: bool = False


class _Details(Struct, gc=False):
    cached_tokens: int | None = None


class _WireUsage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek's spelling
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


_decode_usage = msgspec.json.Decoder(_WireUsage | None, strict=False).decode


def read_usage(raw: msgspec.Raw, earlier: Usage | None = None) -> Usage | None:
    """None if there are no counts to believe. `earlier` supplies the input when only output is reported."""
    try:
        wire: _WireUsage | None = _decode_usage(raw)
    except msgspec.DecodeError:
        return None
    if wire is None:
        return None
    if wire.prompt_tokens is not None:
        details = wire.prompt_tokens_details
        cached = wire.prompt_cache_hit_tokens if details is None else details.cached_tokens
        usage = Usage(wire.prompt_tokens, wire.completion_tokens or 0, cached)
    elif wire.input_tokens is not None:
        # Anthropic's `input_tokens` leaves out what was read from or written to the cache.
        apart = (wire.cache_read_input_tokens or 0) + (wire.cache_creation_input_tokens or 0)
        details = wire.input_tokens_details
        cached = wire.cache_read_input_tokens if details is None else details.cached_tokens
        usage = Usage(wire.input_tokens + apart, wire.output_tokens or 0, cached)
    elif earlier is not None and wire.output_tokens is not None:
        usage = Usage(earlier.input_tokens, wire.output_tokens, earlier.cached_tokens, earlier.estimated)
    else:
        return None
    # No prompt has zero tokens: such counts are a server's placeholder.
    if not (
        0 < usage.input_tokens <= _MAX_BELIEVABLE_TOKENS
        and 0 <= usage.output_tokens <= _MAX_BELIEVABLE_TOKENS
    ):
        return None
    if usage.cached_tokens is not None and not 0 <= usage.cached_tokens <= usage.input_tokens:
        usage.cached_tokens = min(max(usage.cached_tokens, 0), usage.input_tokens)
        usage.estimated = True
    return usage


def decode_leniently(data: bytes, decoder: msgspec.json.Decoder[T]) -> T | None:
    """For JSON that msgspec refuses but Python servers write: NaN, Infinity and halves of surrogate pairs."""
    try:
        document: Any = json.loads(data, parse_constant=lambda _: None)
        return decoder.decode(json.dumps(document, ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
