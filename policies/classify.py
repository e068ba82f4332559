"""A request's class: the phase that takes more predicted work."""

from collections.abc import Collection
from typing import Literal

from policies.profile import Profile, Shape

RequestClass = Literal["prefill-heavy", "decode-heavy"]


def classify(shape: Shape, kinds: Collection[Profile], per_token_target_s: float) -> RequestClass:
    """Judge over one profile for each kind of backend, so the class is the same wherever the request goes."""
    prefill_excess_s = 0.0
    for profile in kinds:
        prefill_excess_s += profile.prefill_work_s(shape) - profile.decode_work_s(shape, per_token_target_s)
    return "prefill-heavy" if prefill_excess_s >= 0 else "decode-heavy"
