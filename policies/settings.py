"""What an operator can set about routing, for the fleet and for each tenant."""

from typing import Literal, get_args

from msgspec import Struct

from policies.targets import LatencyTargets

PolicyName = Literal[
    "cost", "round-robin", "least-requests", "queue-kv-prefix", "least-tokens", "cheapest-first"
]
POLICY_NAMES: tuple[PolicyName, ...] = get_args(PolicyName)

Tier = Literal["priority", "default", "flex"]


class RoutingSettings(Struct, frozen=True):
    policy: PolicyName = "cost"
    targets: LatencyTargets = LatencyTargets()
    learn: bool = True
    spill_at_requests: int = 32  # `cheapest-first` fills each cheap backend to this many
    max_held_requests: int = 4096
    max_wait_s: float = 300.0


class TenantTerms(Struct, frozen=True):
    name: str
    targets: LatencyTargets | None = None  # the fleet's, if None
    weight: float = 1.0  # its share of a contended fleet, against other tenants' weights
    tier: Tier = "default"  # of a request that names none
    pinned_to: frozenset[str] | None = None
    allow_hosted: bool = False
    flex_on_cheapest: bool = True  # otherwise its `flex` work takes spare capacity anywhere
