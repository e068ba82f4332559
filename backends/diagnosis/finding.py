"""The result of one check."""

from typing import Literal

import msgspec

from backends.probe import ProbeError

# A warning means that the backend can serve, but is routed to or accounted for less exactly.
Verdict = Literal["ok", "skipped", "warning", "failed"]


class Finding(msgspec.Struct, frozen=True):
    check: str
    verdict: Verdict
    detail: str
    fix: str = ""


def failure(check: str, error: ProbeError, verdict: Verdict = "failed") -> Finding:
    return Finding(check, verdict, str(error), error.fix)
