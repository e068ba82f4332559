"""The serving process: its socket, its signals, and the order in which it starts and stops."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

import uvicorn
import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.app import build_api
from gateway.client import local_url
from gateway.config.schema import Config, Listen
from gateway.dialects.routes import ROUTES
from gateway.relay.connection import CallerConnection
from gateway.reloading import Reloader, log_warnings
from gateway.service import Service
from gateway.telemetry.logs import configure_logs, log
from policies.errors import FareboxError

# Longer than load balancers keep theirs (up to 600 s), so that it is never the gateway that closes first.
_CALLER_KEEP_ALIVE_S = 620
# After SIGTERM, load balancers take a moment to notice that /readyz fails.
_LATE_ARRIVALS_S = 5.0
_STALL_CHECK_INTERVAL_S = 1.0
_BACKLOG = 4096


def serve(config: Config, reloader: Reloader | None, announce: Callable[[str], None]) -> None:
    """Run until SIGTERM or SIGINT. `announce` gets the base URL once requests are accepted."""
    configure_logs(config.log_level)
    log_warnings(config)
    _raise_open_file_limit()
    with _bind(config.listen) as listener:
        uvloop.run(_run(config, reloader, listener, announce))


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the gateway drains in its own way


async def _run(
    config: Config, reloader: Reloader | None, listener: socket.socket, announce: Callable[[str], None]
) -> None:
    service = Service(config)
    hurry = asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(
            number, lambda: (hurry if service.relay.closing else service.stop_requested).set()
        )
    loop.add_signal_handler(signal.SIGHUP, reloader.requested.set if reloader else lambda: None)
    server = _Server(_uvicorn_config(service))
    jobs: list[asyncio.Task[None]] = []
    try:
        await service.start()
        listener.listen(_BACKLOG)
        serving = _background(server.serve([listener]), service)
        jobs += [_background(job, service) for job in service.background_jobs()]
        jobs.append(_background(_drop_stalled_callers(service, server), service))
        if reloader is not None:
            jobs.append(_background(reloader.run(service), service))
        _tune_garbage_collector()
        url = local_url(Listen(host=config.listen.host, port=listener.getsockname()[1]))
        log(logging.INFO, "started", url=url, boot_id=service.recorder.boot_id)
        announce(f"{url}/v1")

        await service.stop_requested.wait()
        await _drain(service, server, hurry)
        await asyncio.wait([serving])
    finally:
        for job in jobs:
            job.cancel()
        await service.close()
    log(logging.INFO, "stopped")
    if service.failure is not None:
        raise FareboxError("stopped after an internal error; the log has its stack")


async def _drop_stalled_callers(service: Service, server: _Server) -> None:
    """By connection, because a head comes before its request and an unread reply outlives it."""
    while True:
        await asyncio.sleep(_STALL_CHECK_INTERVAL_S)
        now_s, idle_s = monotonic(), service.config.timeouts.idle
        for connection in list(server.server_state.connections):
            if isinstance(connection, CallerConnection):
                connection.check_time(now_s, idle_s)


async def _drain(service: Service, server: _Server, hurry: asyncio.Event) -> None:
    """Fail readiness, serve late arrivals, and end when the last request does. A second signal cuts it."""
    service.relay.closing = True
    limit_s = service.config.timeouts.drain
    log(logging.INFO, "draining", requests=len(service.relay.exchanges), limit_s=limit_s)

    async def finish() -> None:
        await service.wait_until_idle(_LATE_ARRIVALS_S)
        server.should_exit = True
        # Until uvicorn has closed the listener, one more request can arrive.
        while not await service.wait_until_idle(limit_s) or server.server_state.connections:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    waits = [asyncio.create_task(finish()), asyncio.create_task(hurry.wait())]
    await asyncio.wait(waits, timeout=limit_s, return_when=asyncio.FIRST_COMPLETED)
    for wait in waits:
        wait.cancel()
    server.should_exit = True
    await service.cut_requests()
    for connection in list(server.server_state.connections):
        connection.transport.abort()


def _uvicorn_config(service: Service) -> uvicorn.Config:
    return uvicorn.Config(
        _application(service),
        http=CallerConnection,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level=logging.ERROR,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_CALLER_KEEP_ALIVE_S,
        timeout_graceful_shutdown=None,
    )


def _application(service: Service) -> ASGIApp:
    """Inference goes straight to the relay; FastAPI serves everything else."""
    api, relay = build_api(service), service.relay

    def application(scope: Scope, receive: Receive, send: Send) -> Coroutine[Any, Any, None]:
        route = ROUTES.get(scope["path"])
        if route is not None and scope["method"] == "POST":
            return relay.handle(route, scope, receive, send)
        return api(scope, receive, send)

    return application


def _background(job: Coroutine[Any, Any, None], service: Service) -> asyncio.Task[None]:
    def ended(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            service.fail(error)

    task = asyncio.create_task(job)
    task.add_done_callback(ended)
    return task


def _bind(listen: Listen) -> socket.socket:
    """Bound but not listening, so that a taken port fails at once and callers are refused until ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in listen.host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((listen.host, listen.port))
    except OSError as error:
        listener.close()
        raise FareboxError(f"cannot listen on {listen}: {error.strerror}; set `listen` or --listen") from None
    return listener


def _raise_open_file_limit() -> None:
    """Each request in flight holds two sockets, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65_536) if hard < 0 else hard, hard))


def _tune_garbage_collector() -> None:
    """What start-up made lives for ever, and requests free their own objects by reference count."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
