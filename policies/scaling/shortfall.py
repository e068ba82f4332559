"""How far the model of work falls short, judged by answers that were late although it saw enough capacity.

It covers what the model leaves out: a baseline policy, tenants pinned to some backends, other senders.
"""

from math import inf

from policies.placement import Placement
from policies.profile import Shape
from policies.targets import LatencyTargets

_WINDOW_S = 600.0
_FEWEST_ANSWERS = 100
_LATE_SHARE = 0.05
_STEP = 1.1
_MOST = 2.0
_FADE_A_SECOND = 0.1 / 3600
_REACHABLE_SHARE = 0.8  # of its allowance, taken by a request alone on its backend


class Shortfall:
    def __init__(self) -> None:
        self.factor = 1.0
        self._answers = self._late = 0
        self._since_s = self._faded_s = -inf

    def answered(self, answers: int, late: int) -> None:
        self._answers += answers
        self._late += late

    def judge(self, has_enough: bool, now_s: float) -> None:
        self.factor = max(self.factor - _FADE_A_SECOND * (now_s - self._faded_s), 1.0)
        self._faded_s = now_s
        if has_enough and (now_s - self._since_s < _WINDOW_S or self._answers < _FEWEST_ANSWERS):
            return
        if has_enough and self._late > _LATE_SHARE * self._answers:
            self.factor = min(self.factor * _STEP, _MOST)
        self._answers = self._late = 0
        self._since_s = now_s


def is_late_for_want_of_capacity(
    placement: Placement, used: Shape, targets: LatencyTargets, now_s: float
) -> bool:
    arrived_s, first_token_s = placement.job.arrived_s, placement.ticket.first_token_s
    answer_tokens = used.answer_tokens
    first_allowance_s = targets.first_token_allowance_s(used.input_tokens)
    allowance_s = first_allowance_s + targets.per_token_s * answer_tokens
    if now_s - arrived_s <= allowance_s and (first_token_s or arrived_s) - arrived_s <= first_allowance_s:
        return False
    profile = placement.tariff.profile
    prefill_s = profile.prefill_work_s(used) + profile.base_s
    alone_s = prefill_s + answer_tokens * (profile.base_s + profile.decode_terms(used, inf)[1])
    # No number of replicas would help a request that is late even alone.
    return max(prefill_s / first_allowance_s, alone_s / allowance_s) < _REACHABLE_SHARE
