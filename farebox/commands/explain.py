"""`farebox explain`."""

from typing import Annotated

import typer

from farebox import output
from farebox.ledger_options import ZoneOption, find_data_dir
from farebox.options import ConfigOption, Format, FormatOption
from policies.errors import InputError


def explain(
    request_id: Annotated[str, typer.Argument(metavar="ID", help="From x-farebox-request-id or `requests`.")],
    tz: ZoneOption = "UTC",
    output_format: FormatOption = Format.table,
    config: ConfigOption = None,
) -> None:
    """Show why a request went where it did, and the arithmetic of its fare and cost."""
    from gateway.reports import explain_request, parse_period
    from gateway.reports.wording import describe_request

    period = parse_period(tz=tz)
    data_dir = find_data_dir(config)
    explanation = explain_request(data_dir, request_id, period=period)
    if explanation is None:
        raise InputError(f"no request {request_id!r} in {data_dir}; `farebox requests` lists their ids")
    if output_format is Format.json:
        output.print_json(explanation)
    elif output_format is Format.csv:
        leaves = output.flatten(explanation)
        output.print_csv(("field", "value"), ({"field": field, "value": value} for field, value in leaves))
    else:
        output.print_blocks(describe_request(explanation))
