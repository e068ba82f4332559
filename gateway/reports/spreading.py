"""Spreading overhead over tenants, and a payer's part of it over a tag's values. Pure, and exact.

- A tenant's part is the same in every grouping, and so is each day's and each backend's: the running total
  is split again after each of those, and what it has grown by is theirs.
- Usage is fares on rented backends, over the whole fleet. By backend, the one request that was sent to a
  spare replica would pay for all of its idle time.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter

from gateway.ledger.accounts import Account
from gateway.ledger.rollups import Figures
from gateway.overhead import Spread
from gateway.reports.cells import Cell, Cells, add_to, keeping, summed
from policies.money import split_nano

INVOICE_LINE = "invoice_difference"

_Divide = Callable[[int], list[int]]


def spread_overhead(cells: Cells, spread: Spread) -> Cells:
    """Overhead that has nobody to go to stays on its lines."""
    recipients, divide = _recipients(cells, spread)
    if not recipients:
        return cells
    result = {cell: figures for cell, figures in cells.items() if not cell.line}
    lines = summed(
        (
            (cell, Figures(difference_nano=figures.cost_nano))
            if cell.line == INVOICE_LINE
            else (cell, Figures(overhead_nano=figures.cost_nano))
            for cell, figures in cells.items()
            if cell.line
        ),
        keeping("day", "backend"),
    )
    for source, index, share in _shares_of(lines, divide):
        add_to(result, Cell(source.day, source.backend, *recipients[index]), share)
    return result


def by_tag_value(cells: Cells, tagged: Cells) -> Cells:
    """Each payer's figures, split among the values of one tag and the requests that lack it."""
    days_by_payer: defaultdict[Account, Cells] = defaultdict(dict)
    payers = summed(
        (item for item in cells.items() if not item[0].line), keeping("day", "tenant", "cost_centre")
    )
    result = dict(tagged)
    with_tag = summed(tagged.items(), keeping("day", "tenant", "cost_centre"))
    for cell, figures in payers.items():
        own = figures._replace(overhead_nano=0, difference_nano=0)
        result[cell] = own.plus(with_tag[cell].negated()) if cell in with_tag else own
        if figures.overhead_nano or figures.difference_nano:
            days_by_payer[cell.account][cell] = figures
    if days_by_payer:
        fares: defaultdict[Account, Counter[str]] = defaultdict(Counter)
        for cell, figures in result.items():
            fares[cell.account][cell.tag_value] += figures.fare_nano
        for payer, days in days_by_payer.items():
            values, divide = _dividing(+fares[payer] or {"": 1})
            for source, index, share in _shares_of(days, divide):
                add_to(result, source._replace(tag_value=values[index]), share)
    return result


def _dividing(weights: Mapping[str, int]) -> tuple[list[str], _Divide]:
    names = sorted(weights)
    ordered = [weights[name] for name in names]
    return names, lambda amount_nano: split_nano(amount_nano, ordered)


def _recipients(cells: Cells, spread: Spread) -> tuple[Sequence[Account], _Divide]:
    rented = {cell.backend for cell, figures in cells.items() if figures.rent_nano}
    used = [item for item in cells.items() if not item[0].line]
    everywhere = summed(used, attrgetter("account"))
    on_rented = summed((item for item in used if item[0].backend in rented), attrgetter("account"))
    # In order of preference, for a fleet or a tenant that has none of the kinds before.
    measures = [
        {account: figures.fare_nano for account, figures in on_rented.items() if figures.fare_nano > 0},
        {account: figures.fare_nano for account, figures in everywhere.items() if figures.fare_nano > 0},
        {account: figures.requests for account, figures in everywhere.items() if figures.requests > 0},
    ]
    by_tenant: dict[str, dict[Account, int]] = {}
    for measure in reversed(measures):
        found: defaultdict[str, dict[Account, int]] = defaultdict(dict)
        for account in sorted(measure):
            found[account.tenant][account] = measure[account]
        by_tenant |= found
    shares: Counter[str] = Counter(spread.shares if spread.rule == "shares" else ())
    if spread.rule == "usage":
        for account, weight in (measures[0] or measures[1]).items():
            shares[account.tenant] += weight
    tenants, among_tenants = _dividing(+shares)
    accounts = [
        by_tenant.get(name) or {Account(name, spread.cost_centres.get(name, "")): 1} for name in tenants
    ]

    def divide(amount_nano: int) -> list[int]:
        owed = zip(among_tenants(amount_nano), accounts, strict=True)
        return [part for nano, weights in owed for part in split_nano(nano, list(weights.values()))]

    return [account for weights in accounts for account in weights], divide


def _shares_of(sources: Cells, divide: _Divide) -> Iterator[tuple[Cell, int, Figures]]:
    """Each source's overhead and invoice difference, by the index of its recipient."""
    for field in ("overhead_nano", "difference_nano"):
        running_nano, before = 0, divide(0)
        for source in sorted(sources):
            if amount_nano := getattr(sources[source], field):
                running_nano += amount_nano
                after = divide(running_nano)
                for index, (old_nano, new_nano) in enumerate(zip(before, after, strict=True)):
                    if new_nano != old_nano:
                        yield source, index, Figures(**{field: new_nano - old_nano})
                before = after
