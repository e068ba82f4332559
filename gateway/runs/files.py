"""Reading and writing runs and captures, a line at a time."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from gateway.runs.records import FORMAT_VERSION, Captured, CaptureHeader, Result, RunEnd, RunHeader
from policies.errors import InputError

Record = RunHeader | Result | RunEnd | CaptureHeader | Captured

_MAX_LINE_BYTES = 512 * 1024 * 1024
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class _Versioned(msgspec.Struct):
    farebox: str
    version: int


_decode = msgspec.json.Decoder(Record).decode
_decode_version = msgspec.json.Decoder(_Versioned).decode


def line_of(record: Record) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def read_records(path: Path, warnings: list[str]) -> Iterator[tuple[int, Record]]:
    """Each with its line number, the header first. A last line that a crash cut off is only a warning."""
    try:
        with path.open("rb") as file:
            has_header = False
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
                if not (text := line.removeprefix(_BYTE_ORDER_MARK).strip(b" \t\r\n\0")):
                    continue
                try:
                    if not has_header and (found := _decode_version(text)).version > FORMAT_VERSION:
                        raise InputError(f"{path}:{number}: this is version {found.version}; upgrade Farebox")
                    record = _decode(text)
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                    if not has_header:
                        raise InputError(f"{path}:{number}: this is not a run or a capture") from None
                    if line.endswith(b"\n") or file.peek(1):
                        raise InputError(f"{path}:{number}: the line is damaged ({error})") from None
                    warnings.append(f"{path}:{number}: the last line is cut off, and was left out")
                    return
                has_header = True
                yield number, record
            if not has_header:
                raise InputError(f"{path}:1: the file is empty")
    except OSError as error:
        raise InputError(f"{path}: the file cannot be read ({error.strerror})") from None
