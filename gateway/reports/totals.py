"""Adding up a period: whole rollups where it covers them, single slices and requests at its edges."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

from sqlalchemy import Connection, Table, func, select

from gateway.ledger.accounts import Account
from gateway.ledger.grid import ROLLUP_US, ceil_to, floor_to
from gateway.ledger.records import decode_request
from gateway.ledger.schema import accounts, cost_rollups, requests, usage_rollups
from gateway.ledger.slices import totals_between
from gateway.ledger.usage import group_requests, usage_of

# By backend and account number. The names are those of the rollups' columns.
Figures = defaultdict[tuple[str, int], Counter[str]]

_REQUESTS_AT_ONCE = 5_000


class Totals:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.accounts = {number: Account(*names) for number, *names in connection.execute(select(accounts))}
        self._numbers = {account: number for number, account in self.accounts.items()}

    def between(self, since_us: int, until_us: int) -> Figures:
        """Both times are slice boundaries."""
        figures: Figures = defaultdict(Counter)
        whole_from_us = min(ceil_to(since_us, ROLLUP_US), until_us)
        whole_until_us = max(floor_to(until_us, ROLLUP_US), whole_from_us)
        for table in (usage_rollups, cost_rollups):
            self._add_rollups(figures, table, whole_from_us, whole_until_us)
        for start_us, end_us in ((since_us, whole_from_us), (whole_until_us, until_us)):
            if start_us < end_us:
                self._add_requests(figures, start_us, end_us)
                self._add_slices(figures, start_us, end_us)
        return figures

    def next_activity_us(self, since_us: int) -> int | None:
        """The first time from `since_us` on whose rollup holds anything."""
        found = [
            self._connection.scalar(select(func.min(column)).where(column >= floor_to(since_us, ROLLUP_US)))
            for column in (usage_rollups.c.rollup_us, cost_rollups.c.rollup_us)
        ]
        return min((max(since_us, time_us) for time_us in found if time_us is not None), default=None)

    def _add_rollups(self, figures: Figures, table: Table, start_us: int, end_us: int) -> None:
        amounts = [column for column in table.columns if not column.primary_key]
        query = (
            select(table.c.backend, table.c.account, *map(func.sum, amounts))
            .where(table.c.rollup_us >= start_us, table.c.rollup_us < end_us)
            .group_by(table.c.backend, table.c.account)
        )
        for backend, account, *sums in self._connection.execute(query):
            figures[backend, account].update({c.name: int(n) for c, n in zip(amounts, sums, strict=True)})

    def _add_requests(self, figures: Figures, start_us: int, end_us: int) -> None:
        query = select(requests.c.record).where(requests.c.start_us >= start_us, requests.c.start_us < end_us)
        records: Iterator[bytes] = iter(self._connection.scalars(query))
        while groups := group_requests(map(decode_request, islice(records, _REQUESTS_AT_ONCE))):
            for group in groups:
                figures[group.backend, self._numbers[group.account]].update(
                    usage_of(group.requests)._asdict()
                )

    def _add_slices(self, figures: Figures, start_us: int, end_us: int) -> None:
        in_rollup = cost_rollups.c.rollup_us == floor_to(start_us, ROLLUP_US)
        for backend in self._connection.scalars(select(cost_rollups.c.backend).where(in_rollup).distinct()):
            for rent_nano, charges_nano in totals_between(self._connection, backend, start_us, end_us):
                for name, amounts in (("rent_nano", rent_nano), ("charges_nano", charges_nano)):
                    for account, amount_nano in amounts.items():
                        figures[backend, account][name] += amount_nano
