"""What a running gateway's routes ask of its report reader. They see the ledger as its writer left it."""

from pathlib import Path
from typing import Any

from msgspec.json import encode

from gateway.overhead import Spread
from gateway.reports.explanation import explain_request
from gateway.reports.export import write_report
from gateway.reports.period import parse_period
from gateway.reports.question import Question
from gateway.reports.rows import RowFilter, request_page
from gateway.reports.spend import spend_reports


def report(
    data_dir: Path,
    by: str,
    period: dict[str, Any],
    tenant: str | None,
    spread: Spread,
    file_format: str,
    path: Path | None,
) -> bytes | None:
    """JSON is returned. Other formats can be large, and are written to the path."""
    question = Question(by, parse_period(**period), tenant, spread)
    if path is None:
        return encode(spend_reports(data_dir, question, [by], refresh=False)[0])
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        write_report(file, data_dir, question, file_format, refresh=False)
    return None


def requests(data_dir: Path, period: dict[str, Any], only: dict[str, str | None], **paging: Any) -> bytes:
    return encode(
        request_page(data_dir, period=parse_period(**period), only=RowFilter(**only), refresh=False, **paging)
    )


def explanation(data_dir: Path, request_id: str, period: dict[str, Any], tenant: str | None) -> bytes | None:
    found = explain_request(data_dir, request_id, period=parse_period(**period), tenant=tenant, refresh=False)
    return None if found is None else encode(found)
