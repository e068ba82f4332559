"""`farebox report`."""

from enum import StrEnum
from typing import Annotated

import typer

from farebox import output
from farebox.ledger_options import (
    MonthOption,
    SinceOption,
    TenantOption,
    UntilOption,
    ZoneOption,
    find_data_dir,
)
from farebox.options import ConfigOption, Format, FormatOption


class Grouping(StrEnum):
    tenant = "tenant"
    model = "model"
    backend = "backend"
    request_class = "class"
    day = "day"


def report(
    by: Annotated[Grouping, typer.Option("--by", help="What each row is.")] = Grouping.tenant,
    month: MonthOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    tz: ZoneOption = "UTC",
    tenant: TenantOption = None,
    output_format: FormatOption = Format.table,
    config: ConfigOption = None,
) -> None:
    """Show who spent what. The rows and the overhead lines add up to the bill."""
    from gateway.reports import parse_period, spend_report
    from gateway.reports.wording import describe_report, report_lines

    period = parse_period(month=month, since=since, until=until, tz=tz)
    spend = spend_report(find_data_dir(config), by=by.value, period=period, tenant=tenant)
    if output_format is Format.json:
        output.print_json(spend)
    elif output_format is Format.csv:
        output.print_csv([by.value, "overhead", *spend["rows_total"]], report_lines(spend))
        for warning in spend["warnings"]:
            typer.echo(f"farebox: {warning}", err=True)
    else:
        output.print_blocks(describe_report(spend))
