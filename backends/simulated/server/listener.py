"""The listening socket. It uses uvicorn's HTTP protocol without its `Server`, which takes over signals."""

import asyncio
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from backends.simulated.server.app import App

SHUTDOWN_GRACE_S = 1.0


class _Protocol(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.app_state["transport"] = transport  # ASGI has no way to break a connection


class Listener:
    def __init__(self, app: App) -> None:
        self._app = app
        self._state = ServerState()
        self._state.default_headers = [(b"server", b"uvicorn"), (b"vary", b"Origin")]
        self._config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            proxy_headers=False,
            timeout_keep_alive=app.options.keep_alive_s,  # type: ignore[arg-type]  # a fraction works too
        )

    async def open(self, port: int) -> int:
        """Listen, and return the port."""
        self._server = await asyncio.get_running_loop().create_server(
            self._connect, self._app.options.host, port, backlog=2048
        )
        return int(self._server.sockets[0].getsockname()[1])

    async def close(self, *, tell_clients: bool) -> None:
        self._server.close()
        await asyncio.sleep(0)  # lets connections and requests that were just accepted begin
        if tell_clients:
            for exchange in self._app.exchanges:
                exchange.interrupt("shutdown")
            await self._handlers_done()
        for connection in list(self._state.connections):
            connection.transport.abort()
        await self._handlers_done()
        for runner in self._app.runners:
            runner.close()
        await asyncio.sleep(0)  # an aborted transport closes its socket on the loop's next turn

    def _connect(self) -> _Protocol:
        protocol = _Protocol(self._config, self._state, app_state={})
        protocol.access_log = False
        return protocol

    async def _handlers_done(self) -> None:
        if self._state.tasks:
            await asyncio.wait(self._state.tasks, timeout=SHUTDOWN_GRACE_S)
