from decimal import Decimal
from typing import Annotated, Any

import typer

from farebox import output
from farebox.options import ConfigOption, Format, FormatOption


def status(
    config: ConfigOption = None,
    url: Annotated[
        str | None, typer.Option(help="The gateway's address.  [default: from the config]")
    ] = None,
    output_format: FormatOption = Format.table,
) -> None:
    """Show a running gateway's backends: state, queue and live token prices."""
    from gateway.client import fetch_status, locate_gateway

    data = fetch_status(*locate_gateway(config, url))
    if output_format is Format.json:
        output.print_json(data)
    elif output_format is Format.csv:
        rows = [
            dict(output.flatten({**each, "models": " ".join(each["models"])})) for each in data["backends"]
        ]
        output.print_csv(list(rows[0]) if rows else [], rows)
    else:
        _print_table(data)


def _print_table(data: dict[str, Any]) -> None:
    headings = ["backend", "state", "$/hour", "in flight", "running", "waiting", "KV"]
    output.print_table(
        [*headings, "prefill $/M", "+ queue", "decode $/M", "+ queue"], map(_row, data["backends"])
    )
    output.print_text()
    for backend in data["backends"]:
        if backend["reason"]:
            output.print_text(f"{backend['name']}: {backend['reason']}")
        elif backend["running"] is None and backend["usd_per_hour"] is not None:
            output.print_text(f"{backend['name']}: no vLLM metrics, so routing uses the gateway's own counts")
    if not data["ledger"]["database_healthy"]:
        output.print_text("The ledger's database is not being written; requests are kept in the journal.")
    state = "ready" if data["ready"] else f"not ready ({data['reason']})"
    output.print_text(f"The gateway is {state}, with {data['in_flight']} in flight.")


def _row(backend: dict[str, Any]) -> list[object]:
    prices = [
        backend[f"{phase}_usd_per_million"][part]
        for phase in ("prefill", "decode")
        for part in ("fare", "queue")
    ]
    return [
        backend["name"],
        backend["state"],
        None if backend["usd_per_hour"] is None else f"{Decimal(backend['usd_per_hour']):.2f}",
        backend["in_flight"],
        backend["running"],
        backend["waiting"],
        None if backend["kv_usage"] is None else f"{backend['kv_usage']:.0%}",
        *(f"{Decimal(price):.4f}" for price in prices),
    ]
