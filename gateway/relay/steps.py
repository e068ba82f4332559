"""The steps that a request's attempt and a shadow copy share: sending, and giving the place back."""

from time import monotonic

from backends.transport import Headers
from gateway.dialects.routes import MESSAGES
from gateway.dialects.usage import Usage
from gateway.ledger.facts import Request, request_id
from gateway.recorder import Recorder
from gateway.relay.attempt import BackendAttempt
from gateway.relay.ending import Ending
from gateway.relay.entry import open_attempt, used_shape
from gateway.relay.metering import reported_usage
from gateway.telemetry.trace_context import Trace
from gateway.tenants.directory import Tenant
from policies.dispatcher import Dispatcher
from policies.placement import Placement


def record_and_send(
    attempt: BackendAttempt,
    placement: Placement,
    entry: Request,
    entry_started_s: float,
    recorder: Recorder,
    tenant: Tenant,
    forwarded: Headers,
    trace: Trace | None = None,
) -> None:
    """Raises JournalError, with nothing sent, if the attempt cannot be recorded."""
    backend, request = attempt.backend, attempt.request
    body = request.body_for_backend(placement.model, tenant.cache_salt if backend.is_vllm else None)
    version = recorder.tariff_version(placement.replica.name, placement.tariff)
    open_attempt(entry, entry_started_s, placement, version)
    recorder.write(entry)
    headers = [(b"x-request-id", request_id(recorder.boot_id, entry.sequence).encode()), *forwarded]
    if request.route is MESSAGES and backend.spec.api_key:
        headers.append((b"x-api-key", backend.spec.api_key.encode()))
    if trace is not None:
        headers += trace.start_attempt(backend, placement.model)
    attempt.send(headers, body)


def give_place_back(
    attempt: BackendAttempt, placement: Placement, entry: Request, dispatcher: Dispatcher
) -> Usage | None:
    """Ends the attempt if nothing has. Returns the backend's own counts, if they are of a whole answer."""
    if attempt.ending is None:
        attempt.end(Ending("error", "internal_error"))
    whole = reported_usage(attempt) if attempt.is_ok else None
    dispatcher.ended(
        placement,
        monotonic(),
        None if whole is None else used_shape(entry, whole),
        cached_is_reported=whole is not None and whole.cached_tokens is not None,
        is_timed=not attempt.was_paused,
        never_ran=attempt.never_ran or not entry.attempts,
    )
    return whole
