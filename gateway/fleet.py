"""The configured backends, each joined to its replica in the dispatcher and its rent in the ledger."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from random import Random
from time import monotonic

from backends.backend import Backend, BackendSpec
from backends.metrics import Scrape
from gateway.config.schema import BackendConfig, Config
from gateway.ledger.facts import BackendBeat
from gateway.telemetry.logs import log
from policies.dispatcher import Dispatcher
from policies.replica import Replica, State
from policies.targets import LatencyTargets

# A backend that is slower than this to answer its first probe joins later.
_FIRST_PROBE_WAIT_S = 1.5


class Fleet:
    def __init__(
        self, rent_changed: Callable[[], None], watch_failed: Callable[[BaseException], None]
    ) -> None:
        self.dispatcher = Dispatcher(LatencyTargets(), Random())
        self.backends: dict[Replica, Backend] = {}  # draining ones too
        self._replicas: dict[Backend, Replica] = {}
        self._watches: dict[Backend, asyncio.Task[None]] = {}
        self._rent_changed = rent_changed
        self._watch_failed = watch_failed

    async def apply(self, config: Config) -> None:
        """Look at new backends first, then switch all at once, so that a reload refuses no request."""
        current = {backend.spec: backend for replica, backend in self.backends.items() if _serves(replica)}
        specs = [_spec(entry, config) for entry in config.backends]
        wanted = [current.get(spec) or Backend(spec, self) for spec in specs]
        for backend in wanted:
            if backend not in self._watches:
                for earlier in current.values():
                    if (earlier.spec.name, earlier.spec.address) == (backend.spec.name, backend.spec.address):
                        backend.succeed(earlier)
                self._watches[backend] = asyncio.create_task(self._watch(backend))
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_PROBE_WAIT_S):
                for backend in wanted:
                    await backend.probed.wait()

        for backend, replica in self._replicas.items():
            if backend not in wanted:
                replica.state = State.DRAINING
        for backend, entry in zip(wanted, config.backends, strict=True):
            self._enlist(backend, entry, config)
        targets = config.targets
        self.dispatcher.targets = LatencyTargets(
            targets.first_token, targets.per_prompt_token, targets.per_token
        )
        self._update_dispatcher()
        self._rent_changed()

    def drop_drained(self) -> None:
        for replica, backend in list(self.backends.items()):
            if not _serves(replica) and not backend.calls:
                self._rent_changed()  # its rent runs up to now
                del self.backends[replica], self._replicas[backend]
                self._watches[backend].cancel()
                log(logging.INFO, "backend_removed", backend=replica.name)

    async def close(self) -> None:
        watches = list(self._watches.values())
        for watch in watches:
            watch.cancel()
        await asyncio.gather(*watches, return_exceptions=True)

    def can_serve(self) -> bool:
        return any(
            _serves(replica) and backend.health.can_serve for replica, backend in self.backends.items()
        )

    def by_name(self) -> list[tuple[Replica, Backend]]:
        """One entry a name. A backend that is draining after a change gives way to its successor."""
        return list({replica.name: (replica, backend) for replica, backend in self.backends.items()}.values())

    def beats(self) -> list[BackendBeat]:
        return [
            BackendBeat(
                replica.name,
                replica.tariff.rent_nano_per_hour,
                backend.health.state is State.READY,
                backend.scrape.prompt_tokens_total if backend.scrape else None,
                backend.scrape.generation_tokens_total if backend.scrape else None,
            )
            for replica, backend in self.by_name()
        ]

    def health_changed(self, backend: Backend) -> None:
        health = backend.health
        level = logging.INFO if health.state is State.READY else logging.WARNING
        log(level, "backend_state", backend=backend.spec.name, state=health.state, reason=health.reason)
        replica = self._replicas.get(backend)
        if replica is not None and _serves(replica):
            replica.state = health.state
            self._rent_changed()

    def models_changed(self, backend: Backend) -> None:
        if (replica := self._replicas.get(backend)) is not None:
            replica.context_by_model = backend.context_by_model()
            self._update_dispatcher()

    def scraped(self, backend: Backend, scrape: Scrape) -> None:
        replica = self._replicas.get(backend)
        if replica is not None and (scrape.running is not None or scrape.waiting is not None):
            self.dispatcher.scraped(
                replica,
                scrape.running or 0,
                scrape.waiting or 0,
                scrape.kv_usage,
                scrape.kv_tokens,
                monotonic(),
            )

    def _enlist(self, backend: Backend, entry: BackendConfig, config: Config) -> None:
        tariff = entry.tariff(config.targets.per_token)
        replica = self._replicas.get(backend)
        if replica is None:
            replica = Replica(entry.name, tariff, backend.context_by_model(), state=backend.health.state)
            self._replicas[backend], self.backends[replica] = replica, backend
            if backend.scrape is not None:
                self.scraped(backend, backend.scrape)
        elif tariff != replica.tariff:
            replica.set_tariff(tariff)
        replica.unsupported = entry.unsupported_features

    def _update_dispatcher(self) -> None:
        self.dispatcher.set_fleet(filter(_serves, self.backends))

    async def _watch(self, backend: Backend) -> None:
        try:
            await backend.watch()
        except Exception as error:  # noqa: BLE001 - unwatched, the backend would look healthy for ever
            self._watch_failed(error)
        finally:
            del self._watches[backend]


def _serves(replica: Replica) -> bool:
    return replica.state is not State.DRAINING


def _spec(entry: BackendConfig, config: Config) -> BackendSpec:
    return BackendSpec(
        name=entry.name,
        address=entry.address,
        api_key=entry.api_key.get_secret_value() if entry.api_key else None,
        ca_file=entry.ca_file,
        transport="httpx" if entry.uses_httpx else "pool",
        billed_per_token=entry.billed_per_token,
        models=entry.models,
        context_tokens=entry.context_tokens,
        connect_timeout_s=config.timeouts.connect,
        stall_timeout_s=config.timeouts.first_token,
        probe_interval_s=config.probe_interval,
        scrape_interval_s=config.scrape_interval,
    )
