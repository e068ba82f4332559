"""Hashes of a prompt's leading blocks, taken from its bytes as they came.

- Blocks end at fixed offsets, so a later turn of a conversation shares the whole blocks of an earlier one.
- They grow with the offset, so any prompt has a few hundred at most, and a match is short by 6% at worst.
- An image's bytes are not tokens. It is replaced by a stand-in as long as the text that would cost the same.
"""

from itertools import accumulate
from zlib import crc32

from msgspec import Raw

from gateway.dialects.request import ParsedRequest
from gateway.dialects.routes import EMBEDDINGS
from policies.prediction import DEFAULT_BYTES_PER_TOKEN, TOKENS_PER_IMAGE
from policies.prefix_index import Prefix

_FIRST_BLOCK_BYTES = 512
_BLOCKS_OF_EACH_SIZE = 32
_SIZES = 9  # up to 8 MB, which is past any context
BLOCK_ENDS = tuple(
    accumulate(_FIRST_BLOCK_BYTES << size for size in range(_SIZES) for _ in range(_BLOCKS_OF_EACH_SIZE))
)
_MAX_HASHED_BYTES = BLOCK_ENDS[-1]
_STAND_IN_BYTES = int(TOKENS_PER_IMAGE * DEFAULT_BYTES_PER_TOKEN)
_MEDIA_SAMPLE_BYTES = 8192  # from each end; with the length, enough to tell two images apart
_MEDIA_OPENING_BYTES = 64
_SEARCHED_BLOCK_BYTES = 16 * 1024
_MAX_CACHE_KEY_BYTES = 1024


def prompt_prefix(
    request: ParsedRequest, tenant_salt: str | None, model: str, input_tokens: int
) -> Prefix | None:
    """None where no prefix cache would be read, or the prompt is shorter than a block."""
    route, size, controls, fields = request.route, request.size, request.controls, request.fields
    prompt = fields.get(route.prompt_key)
    if prompt is None or route is EMBEDDINGS or size.prompts > 1 or controls.prompt_logprobs is not None:
        return None
    whole_bytes = size.text_bytes + size.media * _STAND_IN_BYTES or len(prompt)
    if whole_bytes <= _FIRST_BLOCK_BYTES:
        return None
    text = memoryview(prompt if size.media_parts is None else _with_stand_ins(prompt, size.media_parts))
    if preamble := [
        memoryview(fields[key])[:_MAX_HASHED_BYTES] for key in route.preamble_keys if key in fields
    ]:
        text = memoryview(b"".join([*preamble, text[:_MAX_HASHED_BYTES]]))
    # As on the backend, a caller's own salt counts only inside its tenant's.
    seed = model if tenant_salt is None else f"{tenant_salt}{model}\0{controls.cache_salt or ''}"
    running, start, length, hashes = crc32(seed.encode()), 0, len(text), []
    for end in BLOCK_ENDS:
        if end >= length:  # the last byte closes the prompt, where a later turn goes on
            break
        running = crc32(text[start:end], running)
        hashes.append(running)
        start = end
    if not hashes:
        return None
    return Prefix(hashes, BLOCK_ENDS, input_tokens / whole_bytes, _cache_key(controls.prompt_cache_key, seed))


def _cache_key(raw: Raw, seed: str) -> int | None:
    """Any value but text is the backend's to refuse."""
    key = bytes(memoryview(raw)[:_MAX_CACHE_KEY_BYTES])
    return crc32(key, crc32(seed.encode())) if key.startswith(b'"') and key != b'""' else None


def _with_stand_ins(prompt: Raw, media_parts: list[Raw]) -> bytearray:
    whole, replaced, position = memoryview(prompt), bytearray(), 0
    for raw in media_parts:
        part = memoryview(raw)
        # A part does not know its offset. Text cannot be taken for it, because there a quote is escaped.
        start = _find(whole, part[:_MEDIA_OPENING_BYTES], position)
        mark = crc32(part[-_MEDIA_SAMPLE_BYTES:], crc32(part[:_MEDIA_SAMPLE_BYTES], len(part)))
        replaced += whole[position:start]
        replaced += mark.to_bytes(4) * (_STAND_IN_BYTES // 4)
        position = start + len(part)
        if len(replaced) > _MAX_HASHED_BYTES:
            return replaced
    return replaced + whole[position : position + _MAX_HASHED_BYTES]


def _find(whole: memoryview, wanted: memoryview, start: int) -> int:
    """A view cannot be searched, and copying all of it would copy the images."""
    for offset in range(start, len(whole), _SEARCHED_BLOCK_BYTES):
        found = bytes(whole[offset : offset + _SEARCHED_BLOCK_BYTES + len(wanted)]).find(wanted)
        if found >= 0:
            return offset + found
    raise ValueError("a part is not in its prompt")
