"""Starting, steering and inspecting a simulated server from Python."""

import asyncio
import dataclasses
import threading
from contextlib import ExitStack
from typing import Any, Self

import uvloop

from backends.simulated.engine import Stats
from backends.simulated.server.app import App
from backends.simulated.server.faults import Fault
from backends.simulated.server.listener import Listener
from backends.simulated.server.options import FIXED_AT_START, Options
from backends.simulated.server.wire import Received


class SimulatedServer:
    """`async with` serves on the running loop, and `with` on a thread. Keywords are fields of `Options`."""

    def __init__(self, options: Options | None = None, /, **changes: Any) -> None:
        self._app = App(dataclasses.replace(options or Options(), **changes))
        self.port = self.options.port
        self._serving: tuple[Listener, asyncio.AbstractEventLoop] | None = None

    @property
    def options(self) -> Options:
        return self._app.options

    @property
    def url(self) -> str:
        """Without `/v1`."""
        host = self.options.host
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    @property
    def requests(self) -> list[Received]:
        """The newest requests to the inference routes, oldest first, those still running included."""
        return list(self._app.inference_log)

    @property
    def other_requests(self) -> list[Received]:
        """The same for every other path: probes, scrapes, model lists."""
        return list(self._app.other_log)

    @property
    def in_flight(self) -> int:
        """Inference requests accepted and not yet ended."""
        return sum(exchange.request.ending is None for exchange in list(self._app.exchanges))

    def stats(self, engine: int = 0) -> Stats:
        """An engine's true figures as of its last step or scrape, whatever /metrics is told to say."""
        return self._app.runners[engine].engine.stats()

    def configure(self, **changes: Any) -> None:
        """Change options, such as `models` or `speed`, while serving."""
        if fixed := sorted(FIXED_AT_START & changes.keys()):
            raise ValueError(f"{', '.join(fixed)} can be set only when the server is made")
        self._app.options = dataclasses.replace(self.options, **changes)
        if self._serving is not None:
            self._serving[1].call_soon_threadsafe(self._app.apply_options)

    def inject(self, fault: Fault, times: int | None = None) -> None:
        """Apply a fault to `times` requests, or to all until cleared, once earlier faults are used up."""
        self._app.faults.add(fault, times)

    def clear_faults(self) -> None:
        """Requests that already have a fault keep it."""
        self._app.faults.clear()

    async def start(self) -> None:
        """Listen. After a stop, come back on the same port with fresh engines."""
        if self._serving is not None:
            raise RuntimeError("the server is already running")
        self._app.boot()
        listener = Listener(self._app)
        self.port = await listener.open(self.port)
        self._serving = listener, asyncio.get_running_loop()

    async def stop(self) -> None:
        """End as vLLM does on SIGTERM: running requests get an error with code 500."""
        await self._close(tell_clients=True)

    async def kill(self) -> None:
        """End as on SIGKILL: connections just close."""
        await self._close(tell_clients=False)

    async def _close(self, *, tell_clients: bool) -> None:
        serving, self._serving = self._serving, None
        if serving is not None:
            await serving[0].close(tell_clients=tell_clients)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def __enter__(self) -> Self:
        loop = uvloop.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, name="simulated-vllm", daemon=True)
        with ExitStack() as cleanup:
            cleanup.callback(loop.close)
            thread.start()
            cleanup.callback(thread.join)
            cleanup.callback(loop.call_soon_threadsafe, loop.stop)
            asyncio.run_coroutine_threadsafe(self.start(), loop).result()
            cleanup.callback(lambda: asyncio.run_coroutine_threadsafe(self.stop(), loop).result())
            self._thread_cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._thread_cleanup.close()
