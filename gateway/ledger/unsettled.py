"""The stretches of each backend's time whose facts have changed since they were last settled for good."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, select

from gateway.ledger import bulk
from gateway.ledger.grid import SLICE_US, ceil_to, floor_to
from gateway.ledger.schema import unsettled

_ALL = select(unsettled).order_by(unsettled.c.start_us, unsettled.c.backend)
_TOUCHING = (
    delete(unsettled)
    .where(
        unsettled.c.backend == bindparam("name"),
        unsettled.c.start_us <= bindparam("end"),
        unsettled.c.end_us >= bindparam("start"),
    )
    .returning(unsettled)
)


class Stretch(NamedTuple):
    """Whole slices. Those of one backend neither overlap nor touch."""

    backend: str
    start_us: int
    end_us: int
    drafted_until_us: int  # the slices before this have provisional figures


def unsettled_stretches(connection: Connection) -> list[Stretch]:
    """Oldest first."""
    return [Stretch(*row) for row in connection.execute(_ALL)]


def mark_unsettled(
    connection: Connection, backends: Iterable[str], start_us: int, end_us: int, *, redraft: bool = False
) -> None:
    start_us, end_us = floor_to(start_us, SLICE_US), ceil_to(end_us, SLICE_US)
    if start_us == end_us:
        return
    for backend in backends:
        joined = [*_take(connection, backend, start_us, end_us), Stretch(backend, start_us, end_us, start_us)]
        first = min(joined, key=lambda stretch: stretch.start_us)
        if redraft:
            first = first._replace(drafted_until_us=min(first.drafted_until_us, start_us))
        bulk.insert(connection, unsettled, [first._replace(end_us=max(one.end_us for one in joined))])


def mark_settled(connection: Connection, stretch: Stretch, until_us: int) -> None:
    _take(connection, stretch.backend, stretch.start_us, stretch.start_us)
    if until_us < stretch.end_us:
        rest = stretch._replace(start_us=until_us, drafted_until_us=max(until_us, stretch.drafted_until_us))
        bulk.insert(connection, unsettled, [rest])


def mark_drafted(connection: Connection, stretch: Stretch, until_us: int) -> None:
    bulk.insert_or_replace(connection, unsettled, [stretch._replace(drafted_until_us=until_us)])


def _take(connection: Connection, backend: str, start_us: int, end_us: int) -> list[Stretch]:
    rows = connection.execute(_TOUCHING, {"name": backend, "start": start_us, "end": end_us})
    return [Stretch(*row) for row in rows]
