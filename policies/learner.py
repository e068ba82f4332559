"""A backend's step model, learned from how long its work really takes.

- Every observation is one equation: seconds = the profile's coefficients · what the engine did meanwhile.
- Errors are relative, and a large one counts for less, so a stray stall moves nothing.
- When most recent errors are large and on one side, the backend has changed speed. All that is known is
  then rescaled at once, rather than waited out.
- What the traffic does not reveal stays at the anchor: the starting profile, scaled to the speed seen, and
  drifting toward what was learned. So one-sided traffic forgets nothing.
"""

from collections import deque
from math import inf, log
from operator import mul
from statistics import median
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from policies.profile import Profile
from policies.regression import Regression

COEFFICIENTS = ("base_s", "per_prefill_token_s", "per_decode_seq_s", "per_kv_token_s", "per_attention_pair_s")

_MEMORY_SAMPLES = 1000
_ANCHOR_MEMORY_SAMPLES = 300  # shorter, so that the anchor has what the equations are about to forget
_MEMORY_AFTER_CHANGE_SAMPLES = 20
_SAMPLES_TO_KNOW_SHAPE = 30
_SETTLING_SAMPLES = 8
_SETTLING_INERTIA = 0.1
_FIRST_FIT_SAMPLES = 5
_MAX_SAMPLES_BETWEEN_FITS = 32
_MIN_SAMPLE_INTERVAL_S = 0.02  # bounds the CPU that learning takes
# The anchor's pull is the noise squared: it stands for a belief that is good to about a factor of two.
_NOISE_RANGE = (0.04, 0.15)
_NOISE_PER_MEDIAN_ERROR = 2.5
_ORDINARY_ERROR = 0.1
_CHANGE_ERROR = 0.2
_CHANGE_WINDOW_SAMPLES = 7
_CHANGE_VOTES = 5
# Nothing that runs a language model steps faster. Such a reply came from a cache, or was buffered.
_FASTEST_STEP_S = 0.0005
_FIRST_OVERHEAD_S = 0.005
# Each coefficient's usual size against the base. It lets one that starts at zero grow.
_USUAL_SHARE_OF_BASE = (1.0, 3e-3, 4e-3, 4e-6, 2e-7, 1.0)


class Work(NamedTuple):
    """What the engine did during an observation, in the order of the coefficients."""

    steps: float
    prefill_tokens: float
    sequence_steps: float
    kv_steps: float
    attention_pairs: float
    requests: int  # 1 if the time includes the way to the engine and back


class Learned(Struct, frozen=True):
    """What is kept across restarts."""

    profile: Profile
    overhead_s: float
    samples: int
    measured: frozenset[str] = frozenset()


class Learner:
    def __init__(
        self,
        start: Profile,
        overhead_s: float = _FIRST_OVERHEAD_S,
        samples: int = 0,
        measured: frozenset[str] = frozenset(),
    ) -> None:
        self.profile = start
        self.overhead_s = overhead_s  # network, tokenizing: what a request pays once, outside the steps
        self.samples = samples
        self.measured = measured  # the names of the profile's limits that the engine has shown
        self.sampled_s = -inf
        self.is_surprised = False  # by the latest sample
        self._coefficients = self._anchor = [
            *(start.base_s, start.per_prefill_token_s, start.per_decode_seq_s),
            *(start.per_kv_token_s, start.per_attention_pair_s, overhead_s),
        ]
        self._regression = Regression(len(self._anchor))
        self._unfitted = 0
        self._changed_s = -inf
        self._unsettled = 0  # samples still to be spent on the size of a change
        self._settling_weight = 0.0
        self._recent: deque[tuple[float, float]] = deque(maxlen=_CHANGE_WINDOW_SAMPLES)  # error, ratio
        self._errors: deque[float] = deque(maxlen=64)

    @property
    def timing_error(self) -> float | None:
        """The median relative error of recent predictions, each made before its observation was taken in."""
        return median(self._errors) if self._errors else None

    @property
    def is_fitted(self) -> bool:
        return self.samples >= _FIRST_FIT_SAMPLES

    @property
    def predicts_well(self) -> bool:
        error = self.timing_error
        return self.is_fitted and error is not None and error < _CHANGE_ERROR

    def learned(self) -> Learned:
        return Learned(self.profile, self.overhead_s, self.samples, self.measured)

    def set_limit(self, name: str, value: int, is_measured: bool) -> None:
        """`name` is a field of the profile. A measured limit stays so until its value changes."""
        if value != getattr(self.profile, name):
            self.profile = replace(self.profile, **{name: value})
            self.measured -= {name}
        if is_measured and name not in self.measured:
            self.measured |= {name}

    def wants_sample(self, began_s: float, now_s: float) -> bool:
        return now_s - self.sampled_s >= _MIN_SAMPLE_INTERVAL_S and began_s >= self._changed_s

    def observe(self, work: Work, elapsed_s: float, slack_s: float, now_s: float) -> bool:
        """`slack_s` is added to both sides when judging the error, for short times with vague edges.

        Returns whether the profile has changed.
        """
        predicted_s = sum(map(mul, self._coefficients, work))
        self.sampled_s = now_s
        if elapsed_s < work.steps * _FASTEST_STEP_S or min(elapsed_s, predicted_s) <= 0:
            return False
        error = log((elapsed_s + slack_s) / (predicted_s + slack_s))
        self.samples += 1
        self._unfitted += 1
        self._errors.append(abs(predicted_s / elapsed_s - 1))
        self.is_surprised = abs(error) > _CHANGE_ERROR
        if self._unsettled:
            self._settle(elapsed_s / predicted_s, predicted_s / (predicted_s + slack_s))
            return True
        self._recent.append((error, elapsed_s / predicted_s))
        has_changed = self.is_surprised and self._follow_change(error, now_s)
        if self._unsettled:
            return True
        weight, scale_s = 1.0, elapsed_s + slack_s
        if abs(error) > _ORDINARY_ERROR and not has_changed:
            # The first samples are all that there is, however far they are from the starting profile.
            weight = max((_ORDINARY_ERROR / error) ** 2, 1 / (1 + self._regression.weight) ** 2)
            scale_s = max(scale_s, predicted_s)  # or one far too quick would weigh more, not less
        self._regression.add(work, elapsed_s, weight, scale_s)
        is_due = self._unfitted >= min(self._regression.weight / 8, _MAX_SAMPLES_BETWEEN_FITS)
        if not self.is_fitted or not (is_due or has_changed):
            return False
        self._fit()
        return True

    def _follow_change(self, error: float, now_s: float) -> bool:
        ratios = [ratio for each, ratio in self._recent if abs(each) > _CHANGE_ERROR and each * error > 0]
        if len(ratios) < _CHANGE_VOTES:
            return False
        self._recent.clear()
        if self.samples > _CHANGE_WINDOW_SAMPLES:
            self._changed_s = now_s  # what began earlier ran at both speeds
            if self._regression.weight > _SAMPLES_TO_KNOW_SHAPE:
                self._unsettled, self._settling_weight = _SETTLING_SAMPLES, 0.0
            self._regression.fade(min(1.0, _MEMORY_AFTER_CHANGE_SAMPLES / self._regression.weight))
            self._rescale(median(ratios))
        return True

    def _settle(self, ratio: float, sharpness: float) -> None:
        """The votes for a change mostly straddled it. Find its size before letting samples bend the shape."""
        self._unsettled -= 1
        self._settling_weight += sharpness
        self.is_surprised = True  # so that it is sampled until this is done
        self._rescale(ratio ** (sharpness / (self._settling_weight + _SETTLING_INERTIA)))

    def _rescale(self, ratio: float) -> None:
        self._regression.fade(1.0, ratio)
        self._anchor = [value * ratio for value in self._anchor]
        self._adopt([value * ratio for value in self._coefficients])

    def _fit(self) -> None:
        regression = self._regression
        regression.fade((1 - 1 / _MEMORY_SAMPLES) ** self._unfitted)
        multiple = regression.best_multiple(self._anchor)
        anchor = [value * multiple for value in self._anchor]
        base_s = max(anchor[0], _FASTEST_STEP_S)
        found = self._coefficients
        widths = [
            max(anchored, now, 0.2 * usual * base_s)
            for anchored, now, usual in zip(anchor, found, _USUAL_SHARE_OF_BASE, strict=True)
        ]
        noise = min(max(_NOISE_PER_MEDIAN_ERROR * median(self._errors), _NOISE_RANGE[0]), _NOISE_RANGE[1])
        found = regression.solve(anchor, widths, noise * noise)
        drift = self._unfitted / _ANCHOR_MEMORY_SAMPLES
        self._anchor = [old + drift * (new - old) for old, new in zip(anchor, found, strict=True)]
        self._unfitted = 0
        self._adopt(found)

    def _adopt(self, found: list[float]) -> None:
        self._coefficients = found
        self.overhead_s = found[5]
        self.profile = replace(
            self.profile,
            base_s=max(found[0], _FASTEST_STEP_S),
            per_prefill_token_s=found[1],
            per_decode_seq_s=found[2],
            per_kv_token_s=found[3],
            per_attention_pair_s=found[4],
        )
