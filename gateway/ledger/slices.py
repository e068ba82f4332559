"""Storing settled slices. Each row remembers what it added to the totals, so a new one can take its place."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, bindparam, delete, func, select

from gateway.ledger import bulk
from gateway.ledger.accounts import FAILED
from gateway.ledger.corrections import load_corrections
from gateway.ledger.grid import ROLLUP_US, floor_to
from gateway.ledger.heartbeats import load_rent
from gateway.ledger.records import MAX_DURATION_US
from gateway.ledger.rollups import Postings
from gateway.ledger.schema import request_costs, slices
from gateway.ledger.settlement import Claim, Settled, settle_unused, settle_used
from gateway.ledger.slice_totals import Entry, EntrySums, at_corrected_prices, entries_of

_decode_entries = msgspec.msgpack.Decoder(list[Entry]).decode
_decode_costs = msgspec.msgpack.Decoder(dict[int, int]).decode

_OF_BACKEND = slices.c.backend == bindparam("name")
_STARTS_WITHIN = (slices.c.start_us >= bindparam("start")) & (slices.c.start_us < bindparam("end"))
_LAST_BEFORE = (
    select(slices.c.start_us, slices.c.end_us, slices.c.request_costs.is_(None))
    .where(_OF_BACKEND, _STARTS_WITHIN)
    .order_by(slices.c.start_us.desc())
    .limit(1)
)
_STORED = select(slices.c.start_us, slices.c.totals, slices.c.request_costs).where(
    _OF_BACKEND, _STARTS_WITHIN
)
_TOTALS = select(slices.c.start_us, slices.c.end_us, slices.c.totals).where(_OF_BACKEND, _STARTS_WITHIN)
_FIRST = select(func.min(slices.c.start_us)).where(_OF_BACKEND, slices.c.start_us >= bindparam("start"))
_NEXT_BACKEND = select(func.min(slices.c.backend)).where(slices.c.backend > bindparam("name"))
_DELETE = delete(slices).where(_OF_BACKEND, _STARTS_WITHIN)


class _Neighbour(NamedTuple):
    start_us: int
    end_us: int
    is_unused: bool


class _Changes:
    """New rows of `slices`, and how they and the rows that they replace change the totals."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._rows: list[tuple[object, ...]] = []
        self._sums: defaultdict[int, EntrySums] = defaultdict(EntrySums)  # by rollup
        self._costs: dict[int, int] = {}

    def add(self, settled: Settled) -> None:
        entries = entries_of(settled)
        self._sums[floor_to(settled.start_us, ROLLUP_US)].add(entries)
        encoded_costs = None
        if settled.claims:
            costs: dict[int, int] = {}
            for claim, cost_nano in zip(settled.claims, settled.costs_nano, strict=True):
                if claim.account != FAILED:
                    key = claim.request_key
                    costs[key] = costs[key] + cost_nano if key in costs else cost_nano
            encoded_costs = msgspec.msgpack.encode(costs)
            for key in costs.keys() & self._costs.keys():
                costs[key] += self._costs[key]
            self._costs.update(costs)
        self._rows.append((self._backend, *settled[:2], msgspec.msgpack.encode(entries), encoded_costs))

    def replace_between(self, connection: Connection, start_us: int, end_us: int) -> None:
        window = {"name": self._backend, "start": start_us, "end": end_us}
        for slice_us, totals, costs in connection.execute(_STORED, window):
            self._sums[floor_to(slice_us, ROLLUP_US)].add(_decode_entries(totals), -1)
            for key, cost_nano in _decode_costs(costs).items() if costs else ():
                self._costs[key] = self._costs.get(key, 0) - cost_nano
        delete_slices(connection, self._backend, start_us, end_us)
        bulk.insert(connection, slices, self._rows)
        postings = Postings()
        for rollup_us, sums in self._sums.items():
            sums.post(postings, rollup_us, self._backend)
        postings.store(connection)
        bulk.insert_or_add(connection, request_costs, [item for item in self._costs.items() if item[1]])


def replace_slices(
    connection: Connection, backend: str, claims: Iterable[Claim], start_us: int, end_us: int, enough: int
) -> int:
    """Settle slices within one rollup. Stops early after `enough` shares, and returns where it stopped."""
    rollup_us = floor_to(start_us, ROLLUP_US)
    # Unused stretches that these slices cut into are redone whole. One that they only follow is joined,
    # so that an idle backend keeps one row a rollup.
    before = _last_before(connection, backend, rollup_us, start_us)
    low_us = before.start_us if before and before.is_unused and before.end_us >= start_us else start_us
    spans = load_rent(connection, backend, low_us, rollup_us + ROLLUP_US)

    if corrections := load_corrections(connection, start_us - MAX_DURATION_US, end_us):
        claims = at_corrected_prices(claims, backend, corrections)

    changes = _Changes(backend)
    done_us = low_us
    for settled in settle_used(spans, claims, start_us, end_us):
        if done_us < settled.start_us:
            changes.add(settle_unused(spans, done_us, settled.start_us))
        changes.add(settled)
        done_us = settled.end_us
        enough -= len(settled.claims)
        if enough <= 0:
            end_us = done_us
            break
    last = _last_before(connection, backend, rollup_us, end_us)
    high_us = max(end_us, last.end_us) if last else end_us
    if done_us < high_us:
        changes.add(settle_unused(spans, done_us, high_us))

    changes.replace_between(connection, low_us, high_us)
    return end_us


def replace_unused_rollups(connection: Connection, backend: str, start_us: int, end_us: int) -> None:
    """Settle whole rollups in which nothing ran, as after a long gap, with one set of queries."""
    spans, changes = load_rent(connection, backend, start_us, end_us), _Changes(backend)
    for rollup_us in range(start_us, end_us, ROLLUP_US):
        changes.add(settle_unused(spans, rollup_us, rollup_us + ROLLUP_US))
    changes.replace_between(connection, start_us, end_us)


def post_between(connection: Connection, postings: Postings, start_us: int, end_us: int) -> None:
    """Gather what was settled between two slice boundaries of one rollup."""
    rollup_us = floor_to(start_us, ROLLUP_US)
    for backend in sliced_backends(connection):
        sums = EntrySums()
        window = {"name": backend, "start": rollup_us, "end": end_us}
        for row_start_us, row_end_us, totals in connection.execute(_TOTALS, window):
            if start_us <= row_start_us and row_end_us <= end_us:
                sums.add(_decode_entries(totals))
            elif row_end_us > start_us:  # only an unused stretch is long enough to be cut
                low_us, high_us = max(start_us, row_start_us), min(end_us, row_end_us)
                spans = load_rent(connection, backend, low_us, high_us)
                sums.add(entries_of(settle_unused(spans, low_us, high_us)))
        sums.post(postings, rollup_us, backend)


def sliced_backends(connection: Connection) -> Iterator[str]:
    """Each by a seek, where DISTINCT would read every slice."""
    backend: str | None = ""
    while (backend := connection.scalar(_NEXT_BACKEND, {"name": backend})) is not None:
        yield backend


def first_slice_us(connection: Connection, backend: str, since_us: int) -> int | None:
    first_us: int | None = connection.scalar(_FIRST, {"name": backend, "start": since_us})
    return first_us


def stored_entries(connection: Connection, backend: str, start_us: int, end_us: int) -> list[Entry]:
    rows = connection.execute(_STORED, {"name": backend, "start": start_us, "end": end_us})
    return [entry for _, totals, _ in rows for entry in _decode_entries(totals)]


def delete_slices(connection: Connection, backend: str, start_us: int, end_us: int) -> None:
    connection.execute(_DELETE, {"name": backend, "start": start_us, "end": end_us})


def _last_before(connection: Connection, backend: str, rollup_us: int, time_us: int) -> _Neighbour | None:
    row = connection.execute(_LAST_BEFORE, {"name": backend, "start": rollup_us, "end": time_us}).first()
    return _Neighbour(*row) if row else None
