"""The request path. Every route and every ending goes through `Relay.handle`.

- A request's start is in the journal before it is sent on, and its ending before the caller's last byte.
- A backend's failure is retried on another backend until an event has been forwarded.
- Each count is released by the scope that took it.
"""

import logging
from time import monotonic

from starlette.types import Receive, Scope, Send

from backends.transport import Headers
from gateway.config.schema import Config
from gateway.dialects.errors import ApiError, retry_after
from gateway.dialects.request import ParsedRequest, parse_request
from gateway.dialects.routes import MESSAGES, Route
from gateway.fleet import Fleet
from gateway.ledger.facts import Request, request_id
from gateway.ledger.journal import JournalError
from gateway.recorder import Recorder, now_us
from gateway.relay.attempt import BackendAttempt
from gateway.relay.ending import Ending, gateway_failed, refused
from gateway.relay.entry import close_attempt, close_entry, open_attempt
from gateway.relay.estimate import Estimate, Estimator
from gateway.relay.exchange import Exchange
from gateway.relay.metering import counted_usage, estimated_usage, reported_usage
from gateway.relay.models import no_backend_error, resolve_model
from gateway.telemetry.logs import log
from gateway.telemetry.tally import Tally
from gateway.tenants.budgets import Budget
from gateway.tenants.directory import Tenant, TenantDirectory, presented_keys
from policies.dispatcher import Placement
from policies.money import format_usd

_MAX_ATTEMPTS = 3


class Relay:
    def __init__(
        self,
        config: Config,
        tenants: TenantDirectory,
        fleet: Fleet,
        estimator: Estimator,
        recorder: Recorder,
        tally: Tally,
    ) -> None:
        self.config = config
        self.tenants = tenants
        self.budgets: dict[str, Budget] = {}
        self.exchanges: set[Exchange] = set()
        self.closing = False
        self._fleet = fleet
        self._dispatcher = fleet.dispatcher
        self._estimator = estimator
        self._recorder = recorder
        self._tally = tally

    async def handle(self, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(route, scope, receive, send)
        connection = exchange.connection
        connection.listener = exchange
        self.exchanges.add(exchange)
        try:
            try:
                tenant = self.tenants.authenticate(presented_keys(exchange.request_headers))
            except ApiError as error:
                self._tally.unauthenticated += 1  # no tenant, so no row
                await exchange.finish(refused(error), [])
                return
            entry = Request(self._recorder.next_sequence(), now_us(), tenant.name, route.name, [])
            try:
                ending = await self._serve(exchange, tenant, entry)
            except ApiError as error:
                ending = refused(error)
            except JournalError:
                ending = _ledger_unavailable()
            except Exception as error:  # noqa: BLE001 - a bug must still end in a row and a reply
                log(logging.ERROR, "internal_error", error, id=self._id(entry))
                ending = gateway_failed(500, "internal_error", "The gateway failed. Its log has the cause.")
            ending = self._record(exchange, entry, ending)
            await exchange.finish(ending, [] if exchange.is_streaming else self._headers(entry, ending))
        finally:
            self.exchanges.discard(exchange)
            if connection.listener is exchange:
                connection.listener = None

    async def _serve(self, exchange: Exchange, tenant: Tenant, entry: Request) -> Ending:
        config, dispatcher = self.config, self._dispatcher
        if len(self.exchanges) > config.limits.requests:
            message = f"The gateway already has {config.limits.requests} requests in flight."
            raise ApiError(429, "too_many_requests", message, headers=retry_after(1))
        body = await exchange.read_body(config.limits.body)
        if exchange.stopped is not None:
            return exchange.stopped
        request = parse_request(exchange.route, body, config)
        entry.streamed, entry.prompts, entry.sequences = (
            request.streamed,
            request.size.prompts,
            request.sequences,
        )
        entry.model = model = resolve_model(request.controls.model, tenant, dispatcher, config)
        pool = dispatcher.pools[model]
        estimate = await self._estimator.estimate(request, tenant, model, pool)
        job = estimate.job
        entry.request_class = dispatcher.classify(job, pool)
        entry.predicted_input_tokens = job.shape.input_tokens
        entry.predicted_output_tokens = job.shape.output_tokens

        budget, held_nano = self.budgets.get(tenant.name), 0
        if budget is not None:
            held_nano = dispatcher.highest_fare_nano(job, pool)
            budget.hold(held_nano, entry.start_us)
        try:
            ending = None
            while exchange.stopped is None:
                placement = dispatcher.place(job, monotonic())
                if isinstance(placement, list):
                    return ending or refused(no_backend_error(model, placement))
                ending = await self._attempt(exchange, tenant, request, estimate, placement, entry)
                if not _may_retry(ending, entry):
                    return ending
                job.tried += (placement.replica.name,)
            return exchange.stopped
        finally:
            if budget is not None:
                budget.release(held_nano)

    async def _attempt(
        self,
        exchange: Exchange,
        tenant: Tenant,
        request: ParsedRequest,
        estimate: Estimate,
        placement: Placement,
        entry: Request,
    ) -> Ending:
        backend, model = self._fleet.backends[placement.replica], estimate.job.model
        counters = self._estimator.counters
        keep_text = not backend.is_vllm and counters.counter(model) is not None
        exchange.attempt = attempt = BackendAttempt(backend, request, self.config.limits.reply, keep_text)
        backend.calls += 1
        try:
            headers = [(b"x-request-id", self._id(entry).encode()), *exchange.forwarded_headers]
            if request.route is MESSAGES and backend.spec.api_key:
                headers.append((b"x-api-key", backend.spec.api_key.encode()))
            body = request.body_for_backend(model, tenant.cache_salt if backend.is_vllm else None)
            version = self._recorder.tariff_version(placement.replica.name, placement.tariff)
            open_attempt(entry, exchange.started_s, placement, version)
            self._recorder.write(entry)
            attempt.send(headers, body)
            ending = await self._follow(exchange, attempt, placement, entry)
        finally:
            if attempt.ending is None:
                attempt.end(Ending("error", "internal_error"))
            backend.calls -= 1
            self._dispatcher.ended(placement, monotonic())

        usage = reported_usage(attempt) or estimated_usage(attempt, placement)
        if ending.outcome == "ok":
            backend.request_succeeded()
            if reported_usage(attempt) is None:
                usage = await counted_usage(attempt, request, model, counters, usage)
            else:
                self._estimator.learn(request, estimate, usage)
        elif ending.backend_at_fault:
            log(
                logging.WARNING,
                "attempt_failed",
                id=self._id(entry),
                backend=backend.spec.name,
                cause=ending.cause,
            )
            backend.request_failed(ending.cause or "", ending.is_conclusive)
        close_attempt(entry, attempt, placement, ending, usage)
        return ending

    async def _follow(
        self, exchange: Exchange, attempt: BackendAttempt, placement: Placement, entry: Request
    ) -> Ending:
        """Wait for the attempt to end, opening the caller's stream when there is something to send."""
        while True:
            has_events = attempt.has_events_for_caller
            if has_events or exchange.keep_alive_due:
                if not exchange.is_streaming:
                    await exchange.start_stream(self._headers(entry, None))
                if has_events:
                    self._dispatcher.first_token(placement, monotonic())
                    attempt.flow(exchange.connection)
                if exchange.keep_alive_due:
                    exchange.write_keep_alive()
            elif attempt.ending is not None:
                return attempt.ending
            else:
                await attempt.changed()

    def _record(self, exchange: Exchange, entry: Request, ending: Ending) -> Ending:
        if exchange.is_streaming and ending.outcome == "ok" and ending.reply is not None:
            ending = gateway_failed(
                502, "not_a_stream", "The backend answered a streamed request with no stream."
            )
        close_entry(entry, exchange.started_s, ending, exchange.is_streaming)
        try:
            self._recorder.write(entry)
        except JournalError:
            if ending.outcome == "ok":
                ending = _ledger_unavailable()
                close_entry(entry, exchange.started_s, ending, exchange.is_streaming)
            self._recorder.write_later(entry)
        if (budget := self.budgets.get(entry.tenant)) is not None:
            budget.charge(entry.fare_nano, entry.start_us)
        self._tally.count(entry)
        if self.config.log_level == "debug":
            fields = {
                "id": self._id(entry),
                "tenant": entry.tenant,
                "outcome": entry.outcome,
                "cause": entry.cause,
            }
            log(logging.DEBUG, "request", **fields)
        return ending

    def _headers(self, entry: Request, ending: Ending | None) -> Headers:
        own_id = self._id(entry).encode()
        # The OpenAI SDK shows `x-request-id` on its replies and errors.
        headers = [(b"x-farebox-request-id", own_id), (b"x-request-id", own_id)]
        if entry.attempts:
            headers.append((b"x-farebox-backend", entry.attempts[-1].backend.encode()))
        if entry.request_class is not None:
            headers.append((b"x-farebox-class", entry.request_class.encode()))
        if ending is not None and ending.outcome == "ok":
            headers.append((b"x-farebox-fare-usd", format_usd(entry.fare_nano).encode()))
        if self.closing:
            headers.append((b"connection", b"close"))
        return headers

    def _id(self, entry: Request) -> str:
        return request_id(self._recorder.boot_id, entry.sequence)


def _may_retry(ending: Ending, entry: Request) -> bool:
    return (
        ending.backend_at_fault
        and ending.cause != "total_timeout"
        and entry.attempts[-1].first_token_us is None
        and len(entry.attempts) < _MAX_ATTEMPTS
    )


def _ledger_unavailable() -> Ending:
    return gateway_failed(
        503, "ledger_unavailable", "The gateway cannot write its ledger, so it serves nothing."
    )
