"""The fluid bound: the highest steady rate at which a fleet could do a trace's work.

Requests are grouped by size and by the backends that can serve them. A linear program splits each group
among the kinds of backend so as to carry the largest multiple of the trace. Each second of a backend holds
its requests' own terms of the step model, and the base of as many steps as the greatest of these needs:

- its requests' contexts, which must fit the KV space at each step;
- their sequences and prompt tokens, of which a step takes only so many;
- the per-token target, which no step may exceed.

Summing fares' work would give more, up to a third on public traces: a fare lets decoding fill a whole step,
as if no prompt were being read in it.
"""

from collections import Counter
from collections.abc import Sequence
from math import log2
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linprog
from scipy.sparse import coo_array

from loadtest.simulation.scenario import Scenario
from loadtest.traces import TraceRequest, period_s
from policies.errors import FareboxError
from policies.profile import Profile, Shape

_BUCKETS_PER_DOUBLING = 2

_Busy = NDArray[np.float64]  # seconds of a backend, under each of the limits on its steps
_Group = dict[int, _Busy]  # by each kind that can serve it


class _Kind(NamedTuple):
    """Backends that can stand in for one another."""

    hardware: Profile
    barred_tenants: frozenset[str]  # pinned to other backends


def fluid_bound(scenario: Scenario, requests: Sequence[TraceRequest]) -> float:
    """As a multiple of the trace's rate. Requests that fit no backend are left out; 0 if that is all."""
    target_s = scenario.settings.targets.per_token_s
    replicas = Counter(_Kind(each.hardware, _barred_from(each.name, scenario)) for each in scenario.backends)
    groups = _groups(requests, list(replicas), target_s)
    # The solver's tolerances are absolute, so time is counted in units of the least that a pass can take.
    unit_s = sum(min(float(busy.max()) for busy in group.values()) for group in groups)
    if not unit_s:
        return 0.0
    scaled = [{kind: busy / unit_s for kind, busy in group.items()} for group in groups]
    available = [_available(kind.hardware, count, target_s) for kind, count in replicas.items()]
    return _most_passes(scaled, available) * period_s(requests) / unit_s


def _busy_s(hardware: Profile, shape: Shape, target_s: float) -> tuple[float, ...]:
    context_tokens, own_step_s, _ = hardware.decode_terms(shape, target_s)
    own_s = hardware.prefill_work_s(shape) + shape.output_tokens * own_step_s
    return (
        own_s + hardware.base_s * shape.output_tokens * context_tokens / hardware.kv_tokens,
        own_s + hardware.base_s * shape.output_tokens / hardware.max_seqs,
        own_s + hardware.base_s * shape.input_tokens / hardware.chunk_tokens,
        own_s,
    )


def _available(hardware: Profile, replicas: int, target_s: float) -> list[float]:
    """In the order of `_busy_s`. The target's steps do not depend on the requests, so they come off here."""
    return [replicas, replicas, replicas, replicas * max(0.0, 1 - hardware.base_s / target_s)]


def _barred_from(backend: str, scenario: Scenario) -> frozenset[str]:
    pins = {name: terms.pinned_to for name, terms in scenario.tenants.items()}
    return frozenset(name for name, allowed in pins.items() if allowed is not None and backend not in allowed)


def _groups(requests: Sequence[TraceRequest], kinds: Sequence[_Kind], target_s: float) -> list[_Group]:
    shapes: dict[tuple[int, int, tuple[int, ...]], list[Shape]] = {}
    for request in requests:
        shape = Shape(request.input_tokens, request.output_tokens)
        able = tuple(
            number
            for number, kind in enumerate(kinds)
            if shape.input_tokens + shape.output_tokens <= kind.hardware.kv_tokens
            and request.tenant not in kind.barred_tenants
        )
        if able:
            shapes.setdefault((_bucket(shape.input_tokens), _bucket(shape.output_tokens), able), []).append(
                shape
            )
    return [
        {
            kind: np.sum([_busy_s(kinds[kind].hardware, shape, target_s) for shape in alike], axis=0)
            for kind in able
        }
        for (_, _, able), alike in shapes.items()
    ]


def _bucket(tokens: int) -> int:
    return int(_BUCKETS_PER_DOUBLING * log2(tokens + 1))


def _most_passes(groups: Sequence[_Group], available: Sequence[list[float]]) -> float:
    """Unknown 0 is the passes in a unit of time; each other is the copies of a group that a kind serves."""
    pairs = [(number, kind) for number, group in enumerate(groups) for kind in group]
    limits = [0.0] * len(groups) + [limit for kind_limits in available for limit in kind_limits]
    terms = [(number, 0, 1.0) for number in range(len(groups))]
    for unknown, (number, kind) in enumerate(pairs, 1):
        terms.append((number, unknown, -1.0))  # passes - the copies served <= 0
        first_row = len(groups) + kind * len(available[kind])
        terms += [(row, unknown, busy) for row, busy in enumerate(groups[number][kind], first_row)]
    rows, unknowns, factors = map(np.array, zip(*terms, strict=True))
    matrix = coo_array((factors, (rows, unknowns)), shape=(len(limits), len(pairs) + 1))
    # The stubs do not know that linprog takes a sparse matrix.
    solution = linprog([-1.0] + [0.0] * len(pairs), matrix, limits)  # type: ignore[call-overload]
    if not solution.success:
        raise FareboxError(f"the fluid bound could not be computed: {solution.message}")
    return abs(float(solution.fun))
