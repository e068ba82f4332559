"""Two model servers that do no work, so that the proxy is what gets measured.

Run as a process, it prints its ports on one line and serves until its stdin ends.
"""

import asyncio
import sys
from contextlib import AsyncExitStack
from typing import cast

import httptools
import msgspec
import uvloop

from loadtest.bench import wire

_SERVERS = 2
_BYTES_PER_TOKEN = 4


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False


class _Request(msgspec.Struct):
    max_tokens: int = 16
    stream: bool = False
    stream_options: _StreamOptions | None = None


class _Stream(msgspec.Struct):
    number: int
    prompt_tokens: int
    output_tokens: int
    include_usage: bool
    sent_tokens: int = 0


class Engine:
    """One server's counters and streams. Like a real engine, it gives every stream one token a step."""

    def __init__(self) -> None:
        self.streams: dict[asyncio.Transport, _Stream] = {}  # one a connection at most
        self._requests = self._prompt_tokens = self._output_tokens = 0
        self._histograms = wire.histogram_metrics()

    def answer(self, path: bytes, body: bytes, transport: asyncio.Transport) -> bytes:
        if path == b"/v1/chat/completions":
            return self._start_chat(body, transport)
        if path == b"/metrics":
            load = wire.load_metrics(len(self.streams), self._prompt_tokens, self._output_tokens)
            return wire.reply(load + self._histograms, b"text/plain; version=0.0.4")
        if path == b"/v1/models":
            return wire.models()
        if path == b"/health":
            return wire.reply(b"")
        return wire.reply(b'{"detail":"Not Found"}', status=b"404 Not Found")

    async def run_steps(self) -> None:
        while True:
            await asyncio.sleep(wire.STEP_S)
            for transport, stream in list(self.streams.items()):
                if not transport.is_closing():
                    transport.write(self._next_chunks(stream))
                if stream.sent_tokens >= stream.output_tokens:
                    del self.streams[transport]

    def _start_chat(self, body: bytes, transport: asyncio.Transport) -> bytes:
        request = msgspec.json.decode(body, type=_Request)
        prompt_tokens = len(body) // _BYTES_PER_TOKEN
        self._requests += 1
        self._prompt_tokens += prompt_tokens
        if not request.stream:
            self._output_tokens += request.max_tokens
            return wire.completion(self._requests, prompt_tokens, request.max_tokens)
        include_usage = request.stream_options is not None and request.stream_options.include_usage
        self.streams[transport] = _Stream(self._requests, prompt_tokens, request.max_tokens, include_usage)
        return wire.STREAM_HEAD

    def _next_chunks(self, stream: _Stream) -> bytes:
        data = b"" if stream.sent_tokens else wire.role_chunk(stream.number)
        stream.sent_tokens += 1
        self._output_tokens += 1
        last = stream.sent_tokens >= stream.output_tokens
        data += wire.token_chunk(stream.number, stream.sent_tokens, last=last)
        if last and stream.include_usage:
            data += wire.usage_chunk(stream.number, stream.prompt_tokens, stream.sent_tokens)
        return data + wire.stream_end() if last else data


class _Connection(asyncio.Protocol):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._parser = httptools.HttpRequestParser(self)
        self._path = self._body = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._engine.streams.pop(self._transport, None)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._transport.write(self._engine.answer(self._path, self._body, self._transport))
        self._path = self._body = b""


async def start_server(stack: AsyncExitStack) -> int:
    """Serve on a free loopback port until the stack closes. Returns the port."""
    engine = Engine()
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Connection(engine), "127.0.0.1", 0, backlog=1024)
    stack.callback(server.close)
    stack.callback(loop.create_task(engine.run_steps()).cancel)
    return int(server.sockets[0].getsockname()[1])


async def _serve() -> None:
    async with AsyncExitStack() as stack:
        print(*[await start_server(stack) for _ in range(_SERVERS)], flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(_serve())
