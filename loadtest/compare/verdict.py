"""Which differences to believe. Among twenty measures, chance alone makes about one measurable."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from loadtest.compare.intervals import ALPHA
from loadtest.compare.measures import ERRORS, Difference

ENOUGH_PAIRS = 30
NEGLIGIBLE_SHARE = 0.02

Finding = Literal["worse", "better", "different", "chance", "negligible", "within-floor", "flattered"]
Outcome = Literal["worse", "mixed", "better", "different", "no-difference", "too-little-data"]


class Verdict(NamedTuple):
    outcome: Outcome
    findings: dict[str, Finding]  # for each measurable difference

    def names(self, finding: Finding) -> list[str]:
        return [name for name, each in self.findings.items() if each == finding]


def judge(differences: Mapping[str, Difference], floors: Mapping[str, Difference]) -> Verdict:
    """`floors` are the differences between two runs of A."""
    beyond_chance = _beyond_chance(differences)
    findings: dict[str, Finding] = {
        name: _finding(difference, floors.get(name)) if name in beyond_chance else "chance"
        for name, difference in differences.items()
        if difference.is_measurable
    }
    # Failing a request or cutting it short saves time and money.
    if "worse" in (findings.get(ERRORS), findings.get("cut_off_rate")):
        for name, finding in findings.items():
            if finding == "better" and differences[name].measure.unit in ("s", "usd"):
                findings[name] = "flattered"
    found = set(findings.values())
    if "worse" in found:
        return Verdict("mixed" if "better" in found else "worse", findings)
    if "better" in found or "different" in found:
        return Verdict("better" if "better" in found else "different", findings)
    answered = differences["total_s"].pairs if "total_s" in differences else 0
    return Verdict("no-difference" if answered >= ENOUGH_PAIRS else "too-little-data", findings)


def _beyond_chance(differences: Mapping[str, Difference]) -> set[str]:
    """Holm's method, which holds the chance of any false finding to ALPHA."""
    names: set[str] = set()
    for name in sorted(differences, key=lambda name: differences[name].estimate.p_value):
        if differences[name].estimate.p_value * (len(differences) - len(names)) >= ALPHA:
            break
        names.add(name)
    return names


def _finding(difference: Difference, floor: Difference | None) -> Finding:
    measure, estimate = difference.measure, difference.estimate
    if measure.unit != "share" and abs(difference.change) < NEGLIGIBLE_SHARE * estimate.a:
        return "negligible"
    if floor is not None and min(abs(estimate.low), abs(estimate.high)) <= abs(floor.change):
        return "within-floor"
    if measure.better == "neither":
        return "different"
    return "better" if (difference.change > 0) == (measure.better == "higher") else "worse"
