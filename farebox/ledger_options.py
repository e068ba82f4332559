"""What the commands that read the ledger share."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from farebox.output import printable

MonthOption = Annotated[str | None, typer.Option("--month", metavar="YYYY-MM", help="One calendar month.")]
SinceOption = Annotated[
    str | None, typer.Option("--since", metavar="TIME", help="From this ISO 8601 date or time on.")
]
UntilOption = Annotated[
    str | None, typer.Option("--until", metavar="TIME", help="Up to, but not including, this date or time.")
]
ZoneOption = Annotated[
    str, typer.Option("--tz", metavar="ZONE", help="The time zone of days, months and times with no offset.")
]
TenantOption = Annotated[str | None, typer.Option("--tenant", metavar="NAME", help="Only this tenant.")]


def find_data_dir(config: Path | None) -> Path:
    """Says so if it holds no ledger, since an empty result could otherwise pass for no spend."""
    from gateway.config.loader import load_data_dir
    from gateway.ledger.catch_up import has_ledger

    data_dir = load_data_dir(config)
    if not has_ledger(data_dir):
        print(printable(f"farebox: there is no ledger in {data_dir} yet"), file=sys.stderr)
    return data_dir
