"""The comparison of two runs, from pairing to the verdict."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from loadtest.compare.gates import Gate, Ruling, rule
from loadtest.compare.intervals import share_interval
from loadtest.compare.measures import AGREEMENTS, Difference, comparable, measure_all
from loadtest.compare.pairing import Pairs, pair
from loadtest.compare.runs import Run
from loadtest.compare.verdict import Verdict, judge

_MAX_EXAMPLES = 5
_MAX_ERROR_CODES = 20


class Agreement(NamedTuple):
    pairs: int
    share: float
    low: float
    high: float
    examples: list[str]  # the ids of the first pairs that disagree


@dataclass
class Comparison:
    runs: dict[str, Run]  # `a`, `b` and perhaps `floor`
    pairs: Pairs
    only_in: dict[str, int]
    differences: dict[str, Difference]
    lacking: dict[str, str]
    floors: dict[str, Difference]  # the second run of A against the first
    agreements: dict[str, Agreement]
    errors: dict[str, tuple[int, int]]  # by code, among the pairs
    verdict: Verdict
    rulings: list[Ruling]

    @property
    def is_passed(self) -> bool:
        return all(ruling.outcome == "passed" for ruling in self.rulings)


def compare(a: Run, b: Run, floor: Run | None = None, gates: Sequence[Gate] = ()) -> Comparison:
    pairs = pair(a, b, floor)
    count = len(pairs.ids)
    differences, lacking = measure_all(pairs)
    floors = {} if pairs.floor is None else measure_all(replace(pairs, b=pairs.floor, floor=None))[0]
    only_in = {"a": len(a.row_by_id) - count, "b": len(b.row_by_id) - count}
    unpaired_share = 1 - count / (count + sum(only_in.values()))
    extra_failed_share = float((pairs.b["failed"] - pairs.a["failed"]).mean())
    return Comparison(
        runs={"a": a, "b": b, **({"floor": floor} if floor else {})},
        pairs=pairs,
        only_in=only_in,
        differences=differences,
        lacking=lacking,
        floors=floors,
        agreements={column: found for column in AGREEMENTS if (found := _agreement(column, pairs))},
        errors=_errors(a, b, pairs.ids),
        verdict=judge(differences, floors),
        rulings=[rule(gate, differences, lacking, unpaired_share, extra_failed_share) for gate in gates],
    )


def _agreement(column: str, pairs: Pairs) -> Agreement | None:
    chosen = comparable(column, pairs, pairs.b)
    if not (total := int(chosen.sum())):
        return None
    (unlike,) = (chosen & (pairs.a[column] != pairs.b[column])).nonzero()
    alike = total - len(unlike)
    examples = [pairs.ids[row] for row in unlike[:_MAX_EXAMPLES]]
    return Agreement(total, alike / total, *share_interval(alike, total), examples)


def _errors(a: Run, b: Run, ids: Sequence[str]) -> dict[str, tuple[int, int]]:
    in_a, in_b = (
        Counter(code for name in ids if (code := run.error_by_row.get(run.row_by_id[name])) is not None)
        for run in (a, b)
    )
    return {code: (in_a[code], in_b[code]) for code, _ in (in_a + in_b).most_common(_MAX_ERROR_CODES)}
