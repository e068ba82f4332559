"""A backend's reply as it came, with its times, kept to be read later in another process."""

from time import monotonic

MAX_TAPE_BYTES = 32 * 1024 * 1024
_PIECE_OVERHEAD_BYTES = 80


class Memory:
    """An allowance that many holders share."""

    def __init__(self, limit_bytes: int) -> None:
        self.free_bytes = limit_bytes

    def take(self, size_bytes: int) -> bool:
        if size_bytes > self.free_bytes:
            return False
        self.free_bytes -= size_bytes
        return True

    def give_back(self, size_bytes: int) -> None:
        self.free_bytes += size_bytes


class Tape:
    """It holds one attempt. Its owner must `clear` it at the end."""

    def __init__(self, memory: Memory) -> None:
        self.status: int | None = None
        self.pieces: list[bytes] = []
        self.times_s: list[float] = []
        self.has_overflowed = False
        self._memory = memory
        self.size_bytes = 0

    def add(self, data: bytes) -> None:
        size_bytes = len(data) + _PIECE_OVERHEAD_BYTES
        if self.has_overflowed:
            return
        if self.size_bytes + size_bytes <= MAX_TAPE_BYTES and self._memory.take(size_bytes):
            self.size_bytes += size_bytes
            self.pieces.append(data)
            self.times_s.append(monotonic())
        else:
            self.clear()
            self.has_overflowed = True

    def clear(self) -> None:
        self._memory.give_back(self.size_bytes)
        self.status, self.pieces, self.times_s = None, [], []
        self.size_bytes, self.has_overflowed = 0, False
