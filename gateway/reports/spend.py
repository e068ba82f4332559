"""The spend report. Its rows and overhead lines add up to its total, which is rent plus per-token charges.

Cost follows the time when the hardware was used; counts, tokens and fares follow each request's start.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from gateway.ledger.accounts import OVERHEAD_LINES
from gateway.ledger.catch_up import reading_ledger
from gateway.ledger.rollups import NOTHING, Figures, total_of
from gateway.overhead import Spread
from gateway.reports.cells import Cells, field_of, summed
from gateway.reports.cents import Cents
from gateway.reports.change import previous_period, price_ratios, split_change
from gateway.reports.forecast import forecast
from gateway.reports.period import BEGINNING_US, END_US, Period, as_closed
from gateway.reports.question import Grouping, Question, parse_grouping
from gateway.reports.sheet import Sheet, tabulate
from gateway.reports.standing import standing
from gateway.reports.totals import Totals
from policies.errors import InputError
from policies.money import divide_rounded, format_cents, format_usd

__all__ = ["Question", "Report", "fares_by_tenant", "spend_report", "spend_reports"]

Report = dict[str, Any]
_RowKey = tuple[str, ...]


def spend_report(data_dir: Path, *, refresh: bool = True, now_us: int | None = None, **asked: Any) -> Report:
    """`asked` are the fields of a `Question`."""
    question = Question(**asked)
    return spend_reports(data_dir, question, [question.by], refresh=refresh, now_us=now_us)[0]


def spend_reports(
    data_dir: Path,
    question: Question,
    groupings: Sequence[str],
    *,
    refresh: bool = True,
    now_us: int | None = None,
) -> list[Report]:
    """One report for each grouping, all from one view of the ledger."""
    parsed = [parse_grouping(by) for by in groupings]
    now_us = time.time_ns() // 1000 if now_us is None else now_us
    with _opened(data_dir, refresh) as totals:
        if any({"tag", "tag:"} & set(grouping.keys) for grouping in parsed):
            names = ", ".join(totals.tag_names()) if question.tenant is None else ""
            raise InputError(f"by: name the tag, as in tag:feature{names and f'; the ledger has {names}'}")
        return [_Reporter(totals, question, grouping, now_us).report() for grouping in parsed]


def fares_by_tenant(data_dir: Path, since_us: int, until_us: int | None) -> dict[str, int]:
    with _opened(data_dir, refresh=True) as totals:
        period = Period(totals.boundary_us(since_us), totals.boundary_us(until_us or END_US))
        cells = tabulate(totals, Grouping(()), period, Spread()).cells
    by_tenant = summed((item for item in cells.items() if not item[0].line), attrgetter("tenant"))
    return {tenant: figures.fare_nano for tenant, figures in by_tenant.items()}


@contextlib.contextmanager
def _opened(data_dir: Path, refresh: bool) -> Iterator[Totals]:
    with reading_ledger(data_dir, refresh=refresh) as connection:
        yield Totals(connection)


class _Reporter:
    def __init__(self, totals: Totals, question: Question, grouping: Grouping, now_us: int) -> None:
        self._totals, self._grouping = totals, grouping
        self._tenant, self._spread = question.tenant, question.spread
        self._asked = as_closed(question.period, totals.closes)
        self._period = period = self._on_boundaries(self._asked)
        self._sheet = tabulate(totals, grouping, period, self._spread)
        # Neither a comparison nor a forecast is made day by day.
        self._by_row = "day" not in grouping.keys
        undated = grouping if self._by_row else Grouping(())
        self._forecast = forecast(totals, undated, period, self._spread, now_us)
        is_running = totals.closed_until_us < period.until_us and now_us < period.until_us
        previous = previous_period(period, min(now_us, totals.last_beat_us or 0) if is_running else None)
        self._previous = previous and self._on_boundaries(previous)
        self._before = tabulate(totals, undated, self._previous, self._spread) if self._previous else Sheet()
        self._ratios = price_ratios(self._before.metered, self._sheet.metered)

    def report(self) -> Report:
        period, sheet, of_fleet = self._period, self._sheet, self._tenant is None
        cents, cells = Cents(sheet.cells), self._visible(sheet.cells)
        used = total_of(figures for cell, figures in cells.items() if not cell.line)
        whole = total_of(cells.values())
        on_lines = _by_line(cells) if of_fleet else {}
        report = {
            "by": ",".join(self._grouping.keys),
            "tenant": self._tenant,
            "month": period.month,
            "tz": str(period.zone),
            "since": None if period.since_us == BEGINNING_US else period.iso(period.since_us),
            "until": None if period.until_us == END_US else period.iso(period.until_us),
            "rows": self._rows(cents),
            "overhead_usd": {line: format_usd(nano) for line, nano in on_lines.items()},
            "total_usd": format_usd(whole.cost_nano),
            "billed_overhead_usd": {line: format_cents(cents.by_line.get(line, 0)) for line in on_lines},
            "billed_total_usd": format_cents(cents.total if of_fleet else cents.of_tenants(self._tenant)),
            "rows_total": _columns(used, cents.of_tenants(self._tenant)),
            "overhead_rule": "mixed" if len(sheet.rules) > 1 else next(iter(sheet.rules), self._spread.rule),
            "usd_per_million_tokens": _per_million(whole.cost_nano, whole.tokens),
            "on_time": _ratio(used.on_time_requests, used.requests),
            "estimated_share": _ratio(used.estimated_fare_nano, used.fare_nano),
            "forecast": self._month_forecast(),
            "change": self._whole_change(),
            **(self._fleet(on_lines) if of_fleet else {}),
            **standing(self._totals, period, of_fleet=of_fleet),
        }
        if period != self._asked:
            report["warnings"].insert(0, _ROUNDED)
        return report

    def _on_boundaries(self, period: Period) -> Period:
        until_us = END_US if period.until_us == END_US else self._totals.boundary_us(period.until_us)
        return replace(period, since_us=self._totals.boundary_us(period.since_us), until_us=until_us)

    def _visible(self, cells: Cells) -> Cells:
        if self._tenant is None:
            return cells
        return {cell: one for cell, one in cells.items() if cell.tenant == self._tenant and not cell.line}

    def _cells_by_row(self, sheet: Sheet) -> dict[_RowKey, Cells]:
        fields = [field_of(key) for key in self._grouping.keys]
        rows: defaultdict[_RowKey, Cells] = defaultdict(dict)
        for cell, figures in self._visible(sheet.tagged if self._grouping.tag else sheet.cells).items():
            if not cell.line and any(figures):
                rows[tuple([getattr(cell, field) for field in fields])][cell] = figures
        return rows

    def _rows(self, cents: Cents) -> list[dict[str, Any]]:
        keys, ahead = self._grouping.keys, self._forecast
        now = self._cells_by_row(self._sheet)
        before = self._cells_by_row(self._before) if self._by_row and self._before.cells else None
        recent = None
        if ahead is not None and self._by_row and _same_span(ahead.month, self._period):
            recent = self._cells_by_row(ahead.recent)
        figures = {row: total_of(cells.values()) for row, cells in now.items()}
        billed = cents.of_rows({row: one.cost_nano for row, one in figures.items()}, keys, self._tenant)
        day_at = keys.index("day") if "day" in keys else None
        rows = []
        for row in sorted(
            now, key=lambda row: ("" if day_at is None else row[day_at], -figures[row].cost_nano, row)
        ):
            forecast_usd = None
            if ahead is not None and recent is not None:
                forecast_usd = format_usd(
                    figures[row].cost_nano + ahead.still_to_come_nano(recent.get(row, {}))
                )
            rows.append(
                {
                    **{key: value or None for key, value in zip(keys, row, strict=True)},
                    **_columns(figures[row], billed[row]),
                    "forecast_usd": forecast_usd,
                    "change": None
                    if before is None
                    else self._change(before.get(row, {}), now[row], with_causes=not self._grouping.tag),
                }
            )
        return rows

    def _change(self, before: Cells, now: Cells, *, with_causes: bool) -> dict[str, str | None]:
        before_nano, now_nano = total_of(before.values()).cost_nano, total_of(now.values()).cost_nano
        causes = split_change(before, now, self._ratios)._asdict()
        return {
            "previous_usd": format_usd(before_nano),
            "total_usd": format_usd(now_nano - before_nano),
            **{f"{cause}_usd": format_usd(nano) if with_causes else None for cause, nano in causes.items()},
        }

    def _whole_change(self) -> dict[str, Any] | None:
        previous, before = self._previous, self._visible(self._before.cells)
        if previous is None or not self._before.cells:
            return None
        now = self._visible(self._sheet.cells)
        return {
            "previous_since": previous.iso(previous.since_us),
            "previous_until": previous.iso(previous.until_us),
            "previous_is_partial": (self._totals.next_activity_us(BEGINNING_US) or 0) > previous.since_us,
            "previous_tokens": total_of(before.values()).tokens,
            **self._change(before, now, with_causes=True),
        }

    def _month_forecast(self) -> dict[str, Any] | None:
        if (ahead := self._forecast) is None:
            return None
        month = self._sheet
        if not _same_span(ahead.month, self._period):
            month = tabulate(self._totals, Grouping(()), ahead.month, self._spread)
        so_far_nano = total_of(self._visible(month.cells).values()).cost_nano
        return {
            "month": ahead.month.month,
            "as_of": ahead.month.iso(ahead.as_of_us, "seconds"),
            "so_far_usd": format_usd(so_far_nano),
            "usd": format_usd(so_far_nano + ahead.still_to_come_nano(self._visible(ahead.recent.cells))),
        }

    def _fleet(self, on_lines: dict[str, int]) -> Report:
        metered = self._sheet.metered
        whole = total_of(metered.values())
        backends = summed((item for item in metered.items() if item[0].backend), attrgetter("backend"))
        overhead = summed((item for item in metered.items() if item[0].line), attrgetter("backend"))
        rented_fare_nano = sum(one.fare_nano for one in backends.values() if one.rent_nano)
        fields = [key for key in ("day", "backend") if key in self._grouping.keys]
        lines = summed(
            (item for item in self._sheet.cells.items() if item[0].line),
            lambda cell: (*(getattr(cell, field) for field in fields), cell.line),
        )
        return {
            "rent_usd": format_usd(whole.rent_nano),
            "per_token_charges_usd": format_usd(whole.charges_nano),
            "recovery_ratio": _ratio(rented_fare_nano, whole.rent_nano),
            "spread_usd": {
                line: format_usd(nano - on_lines[line]) for line, nano in _by_line(metered).items()
            },
            "overhead_rows": [
                {
                    **{key: value or None for key, value in zip([*fields, "line"], row, strict=True)},
                    "cost_usd": format_usd(one.cost_nano),
                    "adjustments_usd": format_usd(one.adjustments_nano),
                }
                for row, one in sorted(lines.items())
                if one.cost_nano or one.adjustments_nano
            ],
            "backends": [
                {
                    "backend": name,
                    "total_usd": format_usd(one.cost_nano),
                    "overhead_usd": format_usd(overhead.get(name, NOTHING).cost_nano),
                    "rented_hours": round(one.rented_us / 3.6e9, 6) if one.rent_nano else None,
                    "recovery_ratio": _ratio(one.fare_nano, one.rent_nano),
                }
                for name, one in sorted(backends.items())
                if one.cost_nano or one.requests
            ],
        }


_ROUNDED = (
    "The period was rounded down: costs are kept by the second, and by the quarter-hour in closed months and "
    "where requests have been dropped."
)


def _same_span(one: Period, other: Period) -> bool:
    return (one.since_us, one.until_us) == (other.since_us, other.until_us)


def _by_line(cells: Cells) -> dict[str, int]:
    lines = summed(cells.items(), attrgetter("line"))
    return {line: lines.get(line, NOTHING).cost_nano for _, line in OVERHEAD_LINES}


def _columns(figures: Figures, billed_cents: int) -> dict[str, Any]:
    return {
        "cost_usd": format_usd(figures.cost_nano),
        "billed_usd": format_cents(billed_cents),
        "direct_usd": format_usd(figures.direct_nano),
        "overhead_usd": format_usd(figures.overhead_nano),
        "invoice_difference_usd": format_usd(figures.difference_nano),
        "adjustments_usd": format_usd(figures.adjustments_nano),
        "fare_usd": format_usd(figures.fare_nano),
        "requests": figures.requests,
        "failed_requests": figures.failed_requests,
        "estimated_requests": figures.estimated_requests,
        "on_time_requests": figures.on_time_requests,
        "input_tokens": figures.input_tokens,
        "cached_tokens": figures.cached_tokens,
        "output_tokens": figures.output_tokens,
        "usd_per_million_tokens": _per_million(figures.cost_nano, figures.tokens),
        "on_time": _ratio(figures.on_time_requests, figures.requests),
        "estimated_share": _ratio(figures.estimated_fare_nano, figures.fare_nano),
    }


def _per_million(cost_nano: int, tokens: int) -> str | None:
    return format_usd(divide_rounded(cost_nano * 1_000_000, tokens)) if tokens > 0 else None


def _ratio(part: int, whole: int) -> float | None:
    return round(part / whole, 6) if whole else None
