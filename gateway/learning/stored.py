"""The file of what was learned. It is a stored format: add a field only with a default.

It holds names from the config and the backends, and numbers. Losing it costs only the time to learn again,
so no trouble with it stops the gateway.
"""

import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gateway.telemetry.logs import log

FILE_NAME = "learned.json"
SET_ASIDE_NAME = "learned.unread.json"
VERSION = 1
_MAX_FILE_BYTES = 64 * 1024 * 1024

# Bounded, because fares follow from them.
_Seconds = Annotated[float, Meta(ge=0, le=3600)]
_Limit = Annotated[int, Meta(ge=1, le=2**63 - 1)]
_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Mean = Annotated[float, Meta(ge=0, le=2**36)]


class StoredProfile(Struct, frozen=True):
    base_s: _Seconds
    per_prefill_token_s: _Seconds
    per_decode_seq_s: _Seconds
    per_kv_token_s: _Seconds
    per_attention_pair_s: _Seconds
    kv_tokens: _Limit
    max_seqs: _Limit
    chunk_tokens: _Limit


class StoredBackend(Struct, frozen=True):
    starting_profile: StoredProfile
    base_models: tuple[str, ...]
    profile: StoredProfile
    overhead_s: _Seconds
    samples: _Count


class Stored(Struct, frozen=True):
    version: int = VERSION
    backends: dict[str, StoredBackend] = {}
    # Each is a key of tenant, model and orders of magnitude, a mean, and how many samples are behind it.
    tokens_per_byte: list[tuple[tuple[str, str, int], _Mean, _Limit]] = []
    output_tokens: list[tuple[tuple[str, str, int, int], _Mean, _Limit]] = []


class _Versioned(Struct):
    version: int


def read_stored(data_dir: Path) -> Stored:
    """A file that cannot be used is moved aside, so that the next write does not destroy it."""
    path = data_dir / FILE_NAME
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES)
        version = msgspec.json.decode(content, type=_Versioned).version
        if version == VERSION:
            return msgspec.json.decode(content, type=Stored)
        cause = "it is from a later release" if version > VERSION else "it is damaged"
    except FileNotFoundError:
        return Stored()
    except OSError as error:
        cause = str(error.strerror)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        cause = "it is damaged"
    with suppress(OSError):
        path = path.replace(data_dir / SET_ASIDE_NAME)
    log(logging.WARNING, "learned_file_unread", cause=cause, kept_as=str(path))
    return Stored()


def write_stored(data_dir: Path, stored: Stored) -> None:
    """Whole or not at all, and for the owner only. Raises OSError."""
    descriptor, name = tempfile.mkstemp(prefix=f"{FILE_NAME}.", dir=data_dir)
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(msgspec.json.encode(stored))
            file.flush()
            os.fsync(descriptor)
        draft.replace(data_dir / FILE_NAME)
    finally:
        draft.unlink(missing_ok=True)
