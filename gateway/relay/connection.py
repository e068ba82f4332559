"""The caller's connection: uvicorn's protocol, with the two things that ASGI can only do through a task.

They are hearing at once that the caller has left or stopped reading, and writing a chunk from a callback.
"""

import asyncio
from typing import Protocol

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STATE_KEY = "connection"


class ConnectionListener(Protocol):
    def caller_left(self) -> None: ...

    def caller_paused(self, paused: bool) -> None: ...


class CallerConnection(HttpToolsProtocol):
    """Found in the ASGI scope as `scope["state"][STATE_KEY]`."""

    listener: ConnectionListener | None = None
    is_closed = False
    is_paused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {**self.app_state, STATE_KEY: self}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.is_closed = True
        if self.listener is not None:
            self.listener.caller_left()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._set_paused(True)

    def resume_writing(self) -> None:
        super().resume_writing()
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
