"""Least squares that forgets, stays non-negative, and falls back on an anchor where the data says nothing.

It is written out because it runs in the serving process, which does not load numpy.
"""

from collections.abc import Sequence
from operator import mul


class Regression:
    def __init__(self, size: int) -> None:
        self.weight = 0.0  # of all the equations still remembered
        self._gram = [[0.0] * size for _ in range(size)]
        self._moments = [0.0] * size

    def add(self, terms: Sequence[float], total: float, weight: float, scale: float) -> None:
        """Take in `terms · x = total`, whose error is in proportion to `scale`."""
        self.weight += weight
        weight /= scale * scale
        for index, term in enumerate(terms):
            if term:
                term *= weight
                self._gram[index] = [
                    known + term * other for known, other in zip(self._gram[index], terms, strict=False)
                ]
                self._moments[index] += term * total

    def fade(self, keep: float, totals_times: float = 1.0) -> None:
        """Weaken every equation so far, and take their totals to have been `totals_times` as large."""
        self.weight *= keep
        keep /= totals_times * totals_times
        self._gram = [[known * keep for known in row] for row in self._gram]
        self._moments = [known * keep * totals_times for known in self._moments]

    def best_multiple(self, of: Sequence[float]) -> float:
        spread = sum(map(mul, of, (sum(map(mul, row, of)) for row in self._gram)))
        return sum(map(mul, of, self._moments)) / spread if spread > 0 else 1.0

    def solve(self, anchor: Sequence[float], widths: Sequence[float], pull: float) -> list[float]:
        """Minimise the squared errors plus `pull` · Σ ((x - anchor) / width)², with no x below zero."""
        free = list(range(len(anchor)))
        while True:
            system = [
                [
                    *(self._gram[i][j] * widths[i] * widths[j] + pull * (i == j) for j in free),
                    self._moments[i] * widths[i] + pull * anchor[i] / widths[i],
                ]
                for i in free
            ]
            found = _eliminate(system)
            if min(found, default=0.0) >= 0:
                solution = [0.0] * len(anchor)
                for index, value in zip(free, found, strict=True):
                    solution[index] = value * widths[index]
                return solution
            del free[found.index(min(found))]


def _eliminate(system: list[list[float]]) -> list[float]:
    """Gauss-Jordan. The matrix is positive definite, so it needs no pivoting."""
    for index in range(len(system)):
        pivot = system[index][index]
        row = system[index] = [value / pivot for value in system[index]]
        for other, values in enumerate(system):
            if other != index and (factor := values[index]):
                system[other] = [value - factor * own for value, own in zip(values, row, strict=False)]
    return [row[-1] for row in system]
