"""Budgets, counted in fares for each UTC day or month.

A request is admitted while what is spent plus what running requests hold is under the budget. So the
overshoot is at most one request's fare, plus whatever running requests turn out to cost above their holds.
"""

import asyncio
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

from gateway.config.schema import BudgetConfig, Config
from gateway.dialects.errors import ApiError, retry_after
from policies.money import format_usd, nano_from_usd


class Budget:
    def __init__(self, config: BudgetConfig, now_us: int) -> None:
        self.per = config.per
        self.limit_nano = nano_from_usd(config.usd)
        self.held_nano = 0
        self._start_period(now_us)

    def hold(self, fare_nano: int, now_us: int) -> None:
        if now_us >= self.end_us:
            self._start_period(now_us)
        if self.spent_nano + self.held_nano < self.limit_nano:
            self.held_nano += fare_nano
            return
        budget = f"The budget of ${format_usd(self.limit_nano).rstrip('0').rstrip('.')} a {self.per}"
        if self.spent_nano < self.limit_nano:
            message = f"{budget} is not spent, but what is left is held by requests that are still running."
            raise ApiError(429, "budget_held", message, headers=retry_after(1))
        message = f"{budget} is spent. It starts again at {_moment(self.end_us).isoformat()}."
        raise ApiError(429, "insufficient_quota", message, headers=[(b"x-should-retry", b"false")])

    def release(self, fare_nano: int) -> None:
        self.held_nano -= fare_nano

    def charge(self, fare_nano: int, request_start_us: int) -> None:
        """As in reports, a fare belongs to the period in which its request started."""
        if request_start_us >= self.start_us:
            self.spent_nano += fare_nano

    def _start_period(self, now_us: int) -> None:
        start = _moment(now_us).replace(hour=0, minute=0, second=0)
        if self.per == "month":
            start = start.replace(day=1)
        end = start + timedelta(days=1) if self.per == "day" else (start + timedelta(days=31)).replace(day=1)
        self.start_us, self.end_us = (int(moment.timestamp()) * 1_000_000 for moment in (start, end))
        self.spent_nano = 0


async def load_budgets(config: Config, current: dict[str, Budget], now_us: int) -> dict[str, Budget]:
    """Each tenant's budget. One that is not being counted yet starts from what the ledger shows."""
    wanted = {tenant.name: tenant.budget for tenant in config.tenants if tenant.budget}
    kept = {
        name: current[name]
        for name, entry in wanted.items()
        if name in current and current[name].per == entry.per
    }
    new = {name: Budget(entry, now_us) for name, entry in wanted.items() if name not in kept}
    for start_us in {budget.start_us for budget in new.values()}:
        fares_nano = await asyncio.to_thread(_fares_since, config.data_dir, start_us)
        for name, budget in new.items():
            if budget.start_us == start_us:
                budget.spent_nano = fares_nano.get(name, 0)
    for name, budget in kept.items():
        budget.limit_nano = nano_from_usd(wanted[name].usd)
    return kept | new


def _fares_since(data_dir: Path, start_us: int) -> dict[str, int]:
    from gateway.reports import Period, spend_report  # SQLAlchemy is large, and most gateways never need it

    rows = spend_report(data_dir, period=Period(since_us=start_us))["rows"]
    return {row["tenant"]: nano_from_usd(Decimal(row["fare_usd"])) for row in rows}


def _moment(time_us: int) -> datetime:
    return datetime.fromtimestamp(time_us // 1_000_000, UTC)
