"""Whole cents for a report. They add up at every level, and a tenant's are the same in every report.

The total is rounded once. It is then handed out between the tenants together and each overhead line, among
the tenants, and among the rows, each time by largest remainder.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

from gateway.reports.cells import Cells
from policies.money import NANO_PER_CENT, divide_rounded, whole_cents

Name = TypeVar("Name", str, tuple[str, ...])


class Cents:
    def __init__(self, cells: Cells) -> None:
        """The cells are the whole fleet's."""
        lines: defaultdict[str, int] = defaultdict(int)
        tenants: defaultdict[str, int] = defaultdict(int)
        for cell, figures in cells.items():
            lines[cell.line] += figures.cost_nano
            if not cell.line:
                tenants[cell.tenant] += figures.cost_nano
        self.total = divide_rounded(sum(lines.values()), NANO_PER_CENT)
        self.by_line = _rounded(lines, self.total)
        self.by_tenant = _rounded(tenants, self.by_line.pop("", 0))

    def of_rows(
        self, rows_nano: Mapping[tuple[str, ...], int], keys: tuple[str, ...], tenant: str | None
    ) -> dict[tuple[str, ...], int]:
        if "tenant" not in keys:
            return _rounded(rows_nano, self.of_tenants(tenant))
        position = keys.index("tenant")
        by_tenant: defaultdict[str, dict[tuple[str, ...], int]] = defaultdict(dict)
        for row, cost_nano in rows_nano.items():
            by_tenant[row[position]][row] = cost_nano
        rounded = (_rounded(rows, self.of_tenants(name)) for name, rows in by_tenant.items())
        return {row: cents for rows in rounded for row, cents in rows.items()}

    def of_tenants(self, tenant: str | None) -> int:
        return sum(self.by_tenant.values()) if tenant is None else self.by_tenant.get(tenant, 0)


def _rounded(amounts_nano: Mapping[Name, int], total_cents: int) -> dict[Name, int]:
    names = sorted(amounts_nano)
    return dict(zip(names, whole_cents([amounts_nano[name] for name in names], total_cents), strict=True))
