"""The configured backends, each joined to its replica in the dispatcher and its rent in the ledger."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from random import Random
from time import monotonic

from msgspec.structs import replace

from backends.backend import Backend, BackendSpec
from backends.metrics import Scrape
from gateway.config.routing import routing_settings
from gateway.config.schema import BackendConfig, Config
from gateway.holding import HeldRequests
from gateway.learning.profiles import LearnedProfiles, start_over
from gateway.ledger.facts import BackendBeat
from gateway.telemetry.logs import log
from policies.dispatcher import Dispatcher
from policies.replica import Replica, State
from policies.room import Reading
from policies.settings import RoutingSettings

# A backend that is slower than this to answer its first probe joins later.
_FIRST_PROBE_WAIT_S = 1.5


class Fleet:
    def __init__(self, rent_changed: Callable[[], None], failed: Callable[[BaseException], None]) -> None:
        self.dispatcher = Dispatcher(RoutingSettings(), Random())
        # Candidates have their own, which counts their load and learns their speed but holds nothing.
        self.copy_dispatcher = Dispatcher(RoutingSettings(), Random())
        self.candidates: dict[str, Replica] = {}  # the backends that take copies only
        self.held = HeldRequests(self.dispatcher, failed)
        self.profiles = LearnedProfiles()
        self.names: list[str] = []  # as configured
        self.backends: dict[Replica, Backend] = {}  # draining ones too
        self._replicas: dict[Backend, Replica] = {}
        self._watches: dict[Backend, asyncio.Task[None]] = {}
        self._rent_changed = rent_changed
        self._failed = failed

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
            if backend not in wanted or not config.learn:
                self.profiles.set_down(replica)
            if backend not in wanted:
                self.dispatcher_of(replica).set_state(replica, State.DRAINING)
        for backend, entry in zip(wanted, config.backends, strict=True):
            self._enlist(backend, entry, config)
        self.names = [entry.name for entry in config.backends]
        names = config.candidate_names
        self.candidates = {one.name: one for one in filter(_serves, self.backends) if one.name in names}
        self._set_fleets(routing_settings(config))
        for backend in wanted:
            self._recall(backend)
            if backend.spec not in current and backend.scrape is not None:
                self._take_scrape(backend, backend.scrape)
        self.held.release()
        self._rent_changed()

    def drop_drained(self) -> None:
        for replica, backend in list(self.backends.items()):
            # Its load also counts a request that has been placed, but whose task has not run yet.
            if not _serves(replica) and not replica.load.requests:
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
        return any(self.backends[replica].health.can_serve for replica in self._live())

    def takes_copies(self, replica: Replica) -> bool:
        return self.candidates.get(replica.name) is replica

    def dispatcher_of(self, replica: Replica) -> Dispatcher:
        return self.copy_dispatcher if self.takes_copies(replica) else self.dispatcher

    def by_name(self) -> list[tuple[Replica, Backend]]:
        """One entry a name. A backend that is draining after a change gives way to its successor."""
        return list({replica.name: (replica, backend) for replica, backend in self.backends.items()}.values())

    def unlisted_names(self) -> list[str]:
        return [replica.name for replica in self._live() if not replica.context_by_model]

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
            self.dispatcher_of(replica).set_state(replica, health.state)
            self._recall(backend)
            self._rent_changed()
            self.held.release()

    def models_changed(self, backend: Backend) -> None:
        if (replica := self._replicas.get(backend)) is not None:
            replica.context_by_model = backend.context_by_model()
            self._set_fleets(self.dispatcher.settings)
            self._recall(backend)
            self.held.release()

    def scraped(self, backend: Backend, scrape: Scrape) -> None:
        self._take_scrape(backend, scrape)
        self.held.release()

    def _live(self) -> Iterator[Replica]:
        return (replica for replica in self.backends if _serves(replica) and not self.takes_copies(replica))

    def _set_fleets(self, settings: RoutingSettings) -> None:
        self.dispatcher.set_fleet(self._live(), settings)
        self.copy_dispatcher.set_fleet(self.candidates.values(), replace(settings, policy="least-requests"))

    def _take_scrape(self, backend: Backend, scrape: Scrape) -> None:
        replica = self._replicas.get(backend)
        if replica is not None and (scrape.running is not None or scrape.waiting is not None):
            self.dispatcher.scraped(replica, _reading(scrape), monotonic())

    def _enlist(self, backend: Backend, entry: BackendConfig, config: Config) -> None:
        tariff = entry.tariff(config.targets.per_token)
        replica = self._replicas.get(backend)
        if replica is None:
            replica = Replica(entry.name, tariff, backend.context_by_model(), state=backend.health.state)
            self._replicas[backend], self.backends[replica] = replica, backend
        else:
            replica.set_tariff(tariff)
            if self.dispatcher.settings.learn and not config.learn:
                start_over(replica)
        replica.unsupported = entry.unsupported_features

    def _recall(self, backend: Backend) -> None:
        """What was learned applies once the backend has answered, and so shown which models it runs."""
        replica = self._replicas[backend]
        has_answered = replica.state in (State.READY, State.FAILING) and backend.models
        if has_answered and self.dispatcher.settings.learn and not backend.spec.billed_per_token:
            self.profiles.follow(replica, backend.base_models())

    async def _watch(self, backend: Backend) -> None:
        try:
            await backend.watch()
        except Exception as error:  # noqa: BLE001 - unwatched, the backend would look healthy for ever
            self._failed(error)
        finally:
            del self._watches[backend]


def _serves(replica: Replica) -> bool:
    return replica.state is not State.DRAINING


def _reading(scrape: Scrape) -> Reading:
    return Reading(
        running=scrape.running or 0,
        waiting=scrape.waiting or 0,
        kv_usage=scrape.kv_usage,
        kv_tokens=scrape.kv_tokens,
        prompt_tokens_total=scrape.prompt_tokens_total,
        cached_tokens_total=scrape.cached_tokens_total,
        generation_tokens_total=scrape.generation_tokens_total,
        prefix_caching=scrape.prefix_caching,
    )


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
