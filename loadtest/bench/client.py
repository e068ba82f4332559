"""A keep-alive HTTP client that costs little enough to share two cores with what it measures."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple, cast

import httptools

from loadtest.bench import BenchError

_MAX_REPLY_BYTES = 16 * 2**20


class Endpoint(NamedTuple):
    """A port on loopback, and the key that it wants."""

    port: int
    key: str


class Reply(NamedTuple):
    status: int
    body: bytes
    reads: int  # of the socket


class Connection(asyncio.Protocol):
    def __init__(self, endpoint: Endpoint) -> None:
        self._headers = (
            f"host: 127.0.0.1:{endpoint.port}\r\nauthorization: Bearer {endpoint.key}\r\n".encode()
        )
        self._parser = httptools.HttpResponseParser(self)
        self._reply: asyncio.Future[Reply] | None = None
        self._body = bytearray()
        self._reads = 0

    async def get(self, path: bytes) -> Reply:
        return await self._exchange(b"GET %b HTTP/1.1\r\n%b\r\n" % (path, self._headers))

    async def post(self, path: bytes, body: bytes) -> Reply:
        request = b"POST %b HTTP/1.1\r\n%bcontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
        return await self._exchange(request % (path, self._headers, len(body), body))

    def _exchange(self, request: bytes) -> asyncio.Future[Reply]:
        if self._transport.is_closing():
            raise BenchError("the server closed a keep-alive connection")
        self._body.clear()
        self._reads = 0
        self._reply = asyncio.get_running_loop().create_future()
        self._transport.write(request)
        return self._reply

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("the connection closed before the reply ended")

    def data_received(self, data: bytes) -> None:
        self._reads += 1
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._fail(f"the reply is not HTTP: {error}")

    def on_body(self, body: bytes) -> None:
        self._body += body
        if len(self._body) > _MAX_REPLY_BYTES:
            self._fail("the reply does not end")

    def on_message_complete(self) -> None:
        if self._reply is not None and not self._reply.done():
            self._reply.set_result(Reply(self._parser.get_status_code(), bytes(self._body), self._reads))

    def _fail(self, cause: str) -> None:
        self._transport.close()
        if self._reply is not None and not self._reply.done():
            self._reply.set_exception(BenchError(cause))


@asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator[Connection]:
    loop = asyncio.get_running_loop()
    try:
        transport, connection = await loop.create_connection(
            lambda: Connection(endpoint), "127.0.0.1", endpoint.port
        )
    except OSError as error:
        raise BenchError(f"cannot connect to port {endpoint.port}: {error.strerror}") from None
    try:
        yield connection
    finally:
        transport.close()
