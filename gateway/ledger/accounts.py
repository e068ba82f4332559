"""Who bears a cost: a tenant's account, with a positive number, or an overhead line, with a negative one."""

from typing import NamedTuple

# These are stored; never renumber them.
IDLE, UNAVAILABLE, SHADOW, REPLAY, FAILED, UNOBSERVED, INVOICE_DIFFERENCE = range(-1, -8, -1)

OVERHEAD_LINES = (
    (IDLE, "idle"),
    (UNAVAILABLE, "unavailable"),
    (SHADOW, "shadow"),
    (REPLAY, "replay"),
    (FAILED, "failed"),
    (UNOBSERVED, "unobserved"),
    (INVOICE_DIFFERENCE, "invoice_difference"),
)


class Account(NamedTuple):
    """What reports can group a tenant's spend by, besides backend and time. Unknown is the empty string."""

    tenant: str
    cost_centre: str = ""
    model: str = ""
    request_class: str = ""

    @property
    def payer(self) -> "Account":
        """The account by which the totals of tags are kept."""
        return Account(self.tenant, self.cost_centre)
