"""The stand-in for a tokenizer and a model: four characters a prompt token, and answers drawn from a hash."""

import hashlib
import json
import random
import zlib
from dataclasses import dataclass
from typing import Any, Literal

CHARS_PER_TOKEN = 4
IMAGE_TOKENS = 256
VOCABULARY_SIZE = 150_000

_WORDS = (
    "a an the of to in on at by for and but or so we it is was has can bus tram fare stop line seat "
    "map day way route city rail pass gate late next last one two ten go run pay ride wait café über"
)
# A few tokens need escapes or several bytes, so that whatever relays them is put to the test.
_TOKENS = (*(f" {word}" for word in _WORDS.split()), ",", ".", "\n", ' "', " 駅")
_MASK = 2**64 - 1

FinishReason = Literal["stop", "length"]


class Prompt:
    def __init__(self, content: str | list[int]) -> None:
        self.content = content if isinstance(content, str) else tuple(content)
        self._items_per_token = CHARS_PER_TOKEN if isinstance(content, str) else 1
        self.tokens = -(-len(content) // self._items_per_token)
        self.digest = _digest(str(content))

    def block_hashes(self, block_tokens: int, salt: object) -> list[int]:
        width = block_tokens * self._items_per_token
        chained = hash(salt)
        return [
            chained := hash((chained, self.content[start : start + width]))
            for start in range(0, len(self.content) - width + 1, width)
        ]

    def token_ids(self) -> list[int]:
        if not isinstance(self.content, str):
            return list(self.content)
        pieces = (
            self.content[at : at + CHARS_PER_TOKEN] for at in range(0, len(self.content), CHARS_PER_TOKEN)
        )
        return [zlib.crc32(piece.encode(errors="replace")) % VOCABULARY_SIZE for piece in pieces]

    def embedding(self, dimensions: int) -> list[float]:
        draw = random.Random(self.digest).gauss
        vector = [draw(0, 1) for _ in range(dimensions)]
        length = sum(value * value for value in vector) ** 0.5
        return [value / length for value in vector]


@dataclass(frozen=True, slots=True)
class Answer:
    """One choice of a reply, settled before the engine starts on it."""

    prompt: Prompt
    seed: int
    tokens: int
    finish_reason: FinishReason

    def text(self, start: int = 0, end: int | None = None) -> str:
        # The end-of-sequence token is counted, but has no text.
        visible = self.tokens - (self.finish_reason == "stop")
        end = visible if end is None else min(end, visible)
        return "".join([_TOKENS[mix(self.seed, at) % len(_TOKENS)] for at in range(start, end)])


def mix(seed: int, number: int) -> int:
    """A hash that, unlike Python's, is the same in every process and version."""
    value = (seed + (number + 1) * 0x9E3779B97F4A7C15) & _MASK
    return ((value ^ value >> 31) * 0xD6E8FEB86659FD93 & _MASK) >> 16


def render_conversation(turns: list[dict[str, Any]], tools: object = None) -> str:
    """The chat template. A conversation starts with the text of its earlier turns, so it hits the cache."""
    parts = [f"<|tools|>\n{json.dumps(tools)}\n"] if tools else []
    for turn in turns:
        calls = json.dumps(turn["tool_calls"]) if turn.get("tool_calls") else ""
        parts.append(f"<|{turn['role']}|>\n{_render_content(turn.get('content'))}{calls}\n")
    return "".join(parts) + "<|assistant|>\n"


def _render_content(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "".join(_render_content(part) for part in content)
    if isinstance(content, dict) and isinstance(text := content.get("text"), str):
        return text
    if isinstance(content, dict) and content.get("type") in ("image_url", "input_image", "image"):
        return f"{_digest(json.dumps(content)):016x}".ljust(IMAGE_TOKENS * CHARS_PER_TOKEN, ".")
    return json.dumps(content)


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())
