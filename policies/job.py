"""A request as the dispatcher sees it: only what a gateway can know before the answer."""

from typing import Any

from msgspec import Struct

from policies.features import NO_FEATURES, Feature
from policies.prefix_index import Prefix
from policies.profile import Shape
from policies.settings import TenantTerms, Tier

NO_BACKENDS: frozenset[str] = frozenset()


class Job(Struct, eq=False):
    models: tuple[str, ...]  # any of these may answer; a backend that serves several uses the first
    shape: Shape  # predicted, with nothing cached
    context_tokens: int  # what a backend's context should hold: the longest prompt and its answer
    tenant: TenantTerms
    arrived_s: float
    tier: Tier = "default"
    streamed: bool = True  # only a stream shows its first token
    prefix: Prefix | None = None
    features: frozenset[Feature] = NO_FEATURES
    barred: frozenset[str] = NO_BACKENDS  # by the operator's rules
    avoided: frozenset[str] = NO_BACKENDS  # by those rules, while another backend remains
    tried: tuple[str, ...] = ()  # backends that have failed it
    limit_tokens: int | None = None  # the caller's cap on each answer
    is_resent: bool = False  # its caller has sent it before, and got no answer
    owner: Any = None  # the caller's own, to know a job that is released from the queue
