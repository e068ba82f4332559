"""A backend as the dispatcher sees it."""

from collections.abc import Mapping
from enum import StrEnum

from policies.features import NO_FEATURES, Feature
from policies.load import Load
from policies.tariff import Tariff


class State(StrEnum):
    STARTING = "starting"  # has not answered a probe yet
    READY = "ready"
    FAILING = "failing"  # answers probes but fails requests; used only when nothing else can serve
    UNHEALTHY = "unhealthy"  # fails probes
    DRAINING = "draining"  # finishes what it has


class Replica:
    def __init__(
        self,
        name: str,
        tariff: Tariff,
        context_by_model: Mapping[str, int | None] | None = None,
        unsupported: frozenset[Feature] = NO_FEATURES,
        state: State = State.STARTING,
    ) -> None:
        self.name = name
        self.tariff = tariff
        self.context_by_model = context_by_model or {}  # None where the limit is unknown
        self.unsupported = unsupported
        self.state = state
        self.load = Load(tariff.profile)

    def set_tariff(self, tariff: Tariff) -> None:
        self.tariff = tariff
        self.load.profile = tariff.profile
