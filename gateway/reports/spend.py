"""The spend report. Its rows and overhead lines add up to its total, which is rent plus per-token charges.

Cost follows the time when the hardware was used; counts, tokens and fares follow each request's start.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, func, select

from gateway.ledger.accounts import OVERHEAD_LINES
from gateway.ledger.bypass import bypass_tokens
from gateway.ledger.catch_up import open_ledger
from gateway.ledger.grid import SLICE_US, ceil_to, floor_to
from gateway.ledger.schema import boots, journal_damage
from gateway.ledger.unsettled import unsettled_stretches
from gateway.reports.period import BEGINNING_US, END_US, WHOLE_LEDGER, Period
from gateway.reports.totals import Figures, Totals
from policies.errors import InputError
from policies.money import format_usd

GROUPINGS = ("tenant", "model", "backend", "class", "day")


@dataclass
class _Sums:
    rows: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    backends: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    overhead_nano: Counter[int] = field(default_factory=Counter)
    bypass: dict[str, tuple[int, int]] = field(default_factory=dict)
    settled_until_us: int | None = None
    provisional: bool = False
    warnings: list[str] = field(default_factory=list)


def spend_report(
    data_dir: Path,
    *,
    by: str = "tenant",
    period: Period = WHOLE_LEDGER,
    tenant: str | None = None,
    refresh: bool = True,
) -> dict[str, Any]:
    if by not in GROUPINGS:
        raise InputError(f"by: {by!r} is not one of {', '.join(GROUPINGS)}")
    sums = _Sums()
    covered = replace(
        period, since_us=floor_to(period.since_us, SLICE_US), until_us=floor_to(period.until_us, SLICE_US)
    )
    if covered.since_us != period.since_us or period.until_us not in (covered.until_us, END_US):
        sums.warnings.append("Costs are kept by the second, so the period was rounded down to whole seconds.")
    with open_ledger(data_dir, refresh=refresh) as database:
        if database is not None:
            with database.reading() as connection:
                _add_up(sums, Totals(connection), by, covered, tenant)
                _note_settlement(sums, connection, covered)
                if tenant is None:
                    sums.bypass = bypass_tokens(connection, covered.since_us, covered.until_us)
                    sums.warnings += _damage_warnings(connection)

    rows = [item for item in sums.rows.items() if any(item[1].values())]
    rows.sort(key=lambda item: (0 if by == "day" else -_cost_nano(item[1]), item[0]))
    used = _total([figures for _, figures in rows])
    lines = OVERHEAD_LINES if tenant is None else ()
    return {
        "by": by,
        "tz": str(period.zone),
        "since": None if period.since_us == BEGINNING_US else period.iso(covered.since_us),
        "until": None if period.until_us == END_US else period.iso(covered.until_us),
        "rows": [{by: key or None, **_row(figures)} for key, figures in rows],
        "overhead_usd": {name: format_usd(sums.overhead_nano[account]) for account, name in lines},
        "total_usd": format_usd(_cost_nano(used) + sums.overhead_nano.total()),
        "rows_total": _row(used),
        "estimated_share": _ratio(used["estimated_fare_nano"], used["fare_nano"]),
        **(_fleet(sums) if tenant is None else {}),
        "settled_until": None if sums.settled_until_us is None else period.iso(sums.settled_until_us),
        "provisional": sums.provisional,
        "warnings": sums.warnings,
    }


def fares_by_tenant(data_dir: Path, since_us: int) -> dict[str, int]:
    rows = spend_report(data_dir, period=Period(since_us=since_us))["rows"]
    return {row["tenant"]: int(row["fare_usd"].replace(".", "")) for row in rows}


def _add_up(sums: _Sums, totals: Totals, by: str, period: Period, tenant: str | None) -> None:
    parts = _days(totals, period) if by == "day" else [("", totals.between(period.since_us, period.until_us))]
    for day, part in parts:
        for (backend, number), figures in part.items():
            account = totals.accounts.get(number)
            if tenant is not None and (account is None or account.tenant != tenant):
                continue
            sums.backends[backend].update(figures)
            if account is None:
                sums.overhead_nano[number] += _cost_nano(figures)
                sums.backends[backend]["overhead_nano"] += _cost_nano(figures)
            else:
                keys = (account.tenant, account.model, backend, account.request_class, day)
                sums.rows[keys[GROUPINGS.index(by)]].update(figures)


def _days(totals: Totals, period: Period) -> Iterator[tuple[str, Figures]]:
    time_us = totals.next_activity_us(period.since_us)
    while time_us is not None and time_us < period.until_us:
        day = period.local(time_us).date()
        # Where clocks are set back across midnight, the next day may already have begun once.
        end_us = max(period.day_start_us(day + timedelta(days=1)), time_us + SLICE_US)
        yield day.isoformat(), totals.between(time_us, min(end_us, period.until_us))
        time_us = totals.next_activity_us(end_us)


def _note_settlement(sums: _Sums, connection: Connection, period: Period) -> None:
    """Figures from the oldest unsettled slice or running gateway's last heartbeat onward may still change."""
    open_from_us = [stretch.start_us for stretch in unsettled_stretches(connection)[:1]]
    running_us = connection.scalar(select(func.min(boots.c.last_beat_us)).where(~boots.c.closed))
    if running_us is not None:
        open_from_us.append(floor_to(running_us, SLICE_US))
    if open_from_us:
        sums.settled_until_us = min(open_from_us)
        sums.provisional = sums.settled_until_us < period.until_us
    elif (last_us := connection.scalar(select(func.max(boots.c.last_beat_us)))) is not None:
        sums.settled_until_us = ceil_to(last_us, SLICE_US)


def _damage_warnings(connection: Connection) -> list[str]:
    places, size_bytes = connection.execute(select(func.count(), func.sum(journal_damage.c.size_bytes))).one()
    if not places:
        return []
    return [
        f"Journals were damaged or missing in {places} place(s), and {size_bytes} bytes were skipped, so the "
        "ledger may lack some requests. What remains of those files is in the data directory's damaged/."
    ]


def _row(figures: Counter[str]) -> dict[str, Any]:
    return {
        "cost_usd": format_usd(_cost_nano(figures)),
        "fare_usd": format_usd(figures["fare_nano"]),
        "requests": figures["requests"],
        "failed_requests": figures["failed_requests"],
        "estimated_requests": figures["estimated_requests"],
        "input_tokens": figures["input_tokens"],
        "cached_tokens": figures["cached_tokens"],
        "output_tokens": figures["output_tokens"],
    }


def _fleet(sums: _Sums) -> dict[str, Any]:
    backends = {name: one for name, one in sorted(sums.backends.items()) if name and any(one.values())}
    rented = _total([figures for figures in backends.values() if figures["rent_nano"]])
    return {
        "rent_usd": format_usd(rented["rent_nano"]),
        "per_token_charges_usd": format_usd(sum(figures["charges_nano"] for figures in backends.values())),
        "recovery_ratio": _ratio(rented["fare_nano"], rented["rent_nano"]),
        "backends": [
            {
                "backend": name,
                "total_usd": format_usd(_cost_nano(figures)),
                "overhead_usd": format_usd(figures["overhead_nano"]),
                "recovery_ratio": _ratio(figures["fare_nano"], figures["rent_nano"]),
            }
            for name, figures in backends.items()
        ],
        "bypass": [
            {"backend": name, "input_tokens": input_tokens, "output_tokens": output_tokens}
            for name, (input_tokens, output_tokens) in sorted(sums.bypass.items())
            if input_tokens or output_tokens
        ],
    }


def _total(parts: list[Counter[str]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return total


def _cost_nano(figures: Counter[str]) -> int:
    return figures["rent_nano"] + figures["charges_nano"]


def _ratio(part: int, whole: int) -> float | None:
    return round(part / whole, 6) if whole else None
