"""The caller's connection: uvicorn's protocol, with the two things that ASGI can only do through a task.

They are hearing at once that the caller has left or stopped reading, and writing a chunk from a callback.
It also adds the limits that uvicorn lacks: on the size of a request's head, and on callers that stall.
"""

import asyncio
from typing import Protocol

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STATE_KEY = "connection"
MAX_HEAD_BYTES = 64 * 1024
_HEAD_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
)


class ConnectionListener(Protocol):
    def caller_left(self) -> None: ...

    def caller_paused(self, paused: bool) -> None: ...


class CallerConnection(HttpToolsProtocol):
    """Found in the ASGI scope as `scope["state"][STATE_KEY]`."""

    listener: ConnectionListener | None = None
    is_closed = False
    is_paused = False
    was_stalled = False
    _head_bytes: int | None = 0  # read so far, while a request's head is awaited
    _unsent_bytes = 0
    _stuck_since_s: float | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {**self.app_state, STATE_KEY: self}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.is_closed = True
        if self.listener is not None:
            self.listener.caller_left()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            # The read in which a head begins may be mostly the body before it, so it counts for little.
            self._head_bytes += len(data) if self._head_bytes else 1
            if self._head_bytes > MAX_HEAD_BYTES:
                self.transport.write(_HEAD_TOO_LARGE)
                self.transport.close()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = self._stuck_since_s = None
        super().on_headers_complete()

    def check_time(self, now_s: float, idle_s: float) -> None:
        """Drop a caller that does not finish its request's head, or does not read what it was sent."""
        unsent_bytes = self.transport.get_write_buffer_size()
        is_reading = not unsent_bytes or unsent_bytes < self._unsent_bytes
        self._unsent_bytes = unsent_bytes
        if is_reading and self._head_bytes is None:
            self._stuck_since_s = None
        elif self._stuck_since_s is None:
            self._stuck_since_s = now_s
        elif now_s - self._stuck_since_s > idle_s:
            self.was_stalled = True
            self.abort()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._set_paused(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stuck_since_s = None
        self._set_paused(False)

    def write_chunk(self, data: bytes) -> None:
        """Only for a response that was started through ASGI without a length, and so is chunked."""
        if not self.transport.is_closing():
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))

    def abort(self) -> None:
        self.transport.abort()

    def _set_paused(self, paused: bool) -> None:
        self.is_paused = paused
        if self.listener is not None:
            self.listener.caller_paused(paused)
