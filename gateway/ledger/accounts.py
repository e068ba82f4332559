"""Who bears a cost: a tenant's account, with a positive number, or an overhead line, with a negative one."""

from typing import NamedTuple

IDLE, UNAVAILABLE, SHADOW, REPLAY, FAILED, UNOBSERVED = range(-1, -7, -1)  # stored; never renumber

OVERHEAD_LINES = (
    (IDLE, "idle"),
    (UNAVAILABLE, "unavailable"),
    (SHADOW, "shadow"),
    (REPLAY, "replay"),
    (FAILED, "failed"),
    (UNOBSERVED, "unobserved"),
)


class Account(NamedTuple):
    """What reports can group a tenant's spend by, besides backend and time. Unknown is the empty string."""

    tenant: str
    model: str
    request_class: str
