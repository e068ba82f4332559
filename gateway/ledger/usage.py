"""Counts, tokens and fares of requests. These follow a request's start and need no settlement."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select

from gateway.ledger import bulk
from gateway.ledger.accounts import Account
from gateway.ledger.facts import Request
from gateway.ledger.grid import ROLLUP_US
from gateway.ledger.schema import accounts

_OF_TENANTS = select(accounts).where(accounts.c.tenant.in_(bindparam("tenants", expanding=True)))


class Group(NamedTuple):
    """Requests that share a row of `usage_rollups`."""

    rollup_us: int
    backend: str  # of the last attempt; empty if there was none
    account: Account
    requests: list[Request]


class Usage(NamedTuple):
    """The figures in a row of `usage_rollups`."""

    requests: int = 0
    failed_requests: int = 0
    estimated_requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    fare_nano: int = 0
    estimated_fare_nano: int = 0


def group_requests(requests: Iterable[Request]) -> list[Group]:
    grouped: defaultdict[tuple[int, str, str, str | None, str | None], list[Request]] = defaultdict(list)
    for request in requests:
        backend = request.attempts[-1].backend if request.attempts else ""
        key = request.start_us // ROLLUP_US, backend, request.tenant, request.model, request.request_class
        grouped[key].append(request)
    return [
        Group(rollup * ROLLUP_US, backend, Account(tenant, model or "", request_class or ""), members)
        for (rollup, backend, tenant, model, request_class), members in grouped.items()
    ]


def usage_of(requests: Sequence[Request]) -> Usage:
    estimated = [request for request in requests if request.tokens_estimated]
    outcomes = [request.outcome for request in requests]
    return Usage(
        requests=len(requests),
        failed_requests=outcomes.count("error") + outcomes.count("rejected"),
        estimated_requests=len(estimated),
        input_tokens=sum([request.input_tokens for request in requests]),
        cached_tokens=sum([request.cached_tokens or 0 for request in requests]),
        output_tokens=sum([request.output_tokens for request in requests]),
        fare_nano=sum([request.fare_nano for request in requests]),
        estimated_fare_nano=sum([request.fare_nano for request in estimated]),
    )


def number_accounts(connection: Connection, wanted: set[Account]) -> dict[Account, int]:
    """Look accounts up, and open those that are new."""
    numbers = {
        Account(*names): number
        for tenants in bulk.in_lists({account.tenant for account in wanted})
        for number, *names in connection.execute(_OF_TENANTS, {"tenants": tenants})
    }
    if new := sorted(wanted - numbers.keys()):
        first = (connection.scalar(select(func.max(accounts.c.number))) or 0) + 1
        numbers.update({account: number for number, account in enumerate(new, first)})
        bulk.insert(connection, accounts, [(numbers[account], *account) for account in new])
    return numbers
