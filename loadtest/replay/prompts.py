"""Made-up prompts of a given length, which repeat only where their blocks' hashes do."""

from collections.abc import Sequence
from hashlib import shake_128

from loadtest.traces.request import BLOCK_TOKENS

# After a space, each is one token of the usual vocabularies. Being equally long, they can be drawn in bulk.
EVERY_WORD = (
    " the and for was are but not you all can had her his one our out"
    " day get has him how man new now old see two way who boy did its"
    " let put say she too use any big end far few got may men off own"
    " run set top try war why yet ago air art bad car cut eye job law"
)
_WORD_BYTES = 4
WORD_COUNT = len(EVERY_WORD) // _WORD_BYTES
_LETTER_TABLES = [EVERY_WORD.encode()[at::_WORD_BYTES] * (256 // WORD_COUNT) for at in range(_WORD_BYTES)]
_KEY_BYTES = 16


def made_up_prompt(
    words: int, hash_ids: Sequence[int], request_id: str, seed: int, tokens_per_word: float = 1.0
) -> str:
    """What the hashes do not cover belongs to this request alone."""
    block_words = round(BLOCK_TOKENS / tokens_per_word)
    key, draws = b"%d" % seed, bytearray()
    for hash_id in hash_ids[: -(-words // block_words)]:
        drawn = shake_128(b"%b block %d" % (key, hash_id)).digest(_KEY_BYTES + block_words)
        key = drawn[:_KEY_BYTES]
        draws += drawn[_KEY_BYTES:]
    del draws[words:]
    draws += shake_128(f"{seed} request {request_id}".encode()).digest(words - len(draws))
    text = bytearray(words * _WORD_BYTES)
    for at, letters in enumerate(_LETTER_TABLES):
        text[at::_WORD_BYTES] = draws.translate(letters)
    return text.decode()
