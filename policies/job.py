"""A request as the dispatcher sees it: only what a gateway can know before the answer."""

from msgspec import Struct

from policies.features import NO_FEATURES, Feature
from policies.profile import Shape


class Job(Struct, gc=False):
    model: str
    shape: Shape  # predicted
    context_tokens: int  # what a backend's context should hold: the longest prompt and its answer
    streamed: bool = True  # only a stream shows its first token
    features: frozenset[Feature] = NO_FEATURES
    pinned_to: frozenset[str] | None = None
    allow_hosted: bool = False
    tried: tuple[str, ...] = ()  # backends that have failed it
