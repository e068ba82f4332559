"""Reading the ledger, as JSON-ready data. These functions block, so a server calls them in a thread.

Each first stores what the journals hold and settles it, unless `refresh` is false. Given a `tenant`, it
returns nothing about any other tenant and no totals of the fleet.
"""

from gateway.reports.explanation import explain_request
from gateway.reports.period import Period, parse_period
from gateway.reports.question import GROUPINGS
from gateway.reports.rows import ROW_KEYS, RowFilter, request_page, request_rows
from gateway.reports.spend import spend_report

__all__ = [
    "GROUPINGS",
    "ROW_KEYS",
    "Period",
    "RowFilter",
    "explain_request",
    "parse_period",
    "request_page",
    "request_rows",
    "spend_report",
]
