"""What goes into one simulated run, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from loadtest.traces.request import TraceRequest
from policies.classify import RequestClass
from policies.profile import Profile
from policies.settings import RoutingSettings, TenantTerms


@dataclass(frozen=True)
class SimulatedBackend:
    name: str
    rent_nano_per_hour: int
    hardware: Profile  # the truth, which the router is not shown
    prior: Profile  # what the router starts from
    padded: bool = False
    jitter: float = 0.0
    speed_changes: tuple[tuple[float, float], ...] = ()  # (time_s, speed from then on)
    joins_at_s: float = 0.0


@dataclass(frozen=True)
class Scenario:
    backends: tuple[SimulatedBackend, ...]
    settings: RoutingSettings = field(default_factory=RoutingSettings)
    tenants: Mapping[str, TenantTerms] = field(default_factory=dict)  # others get the fleet's terms
    scrape_interval_s: float = 0.5
    seed: int = 0


class Outcome(Struct, gc=False):
    """Times are since the request's arrival. One that was refused has no backend, and is late."""

    request: TraceRequest
    request_class: RequestClass = "decode-heavy"
    backend: str | None = None
    held_s: float = 0.0  # in the gateway's queue
    first_token_s: float = 0.0
    last_token_s: float = 0.0
    on_time: bool = False
    cached_tokens: int = 0
    fare_nano: int = 0  # at the profile that the router had when it sent the request
    true_fare_nano: int = 0  # at the hardware's


@dataclass(frozen=True)
class Run:
    outcomes: list[Outcome]  # of the scored requests, in order of arrival
    end_s: float  # when the last of them ended
    learned: dict[str, Profile]
    abandoned: bool  # stopped early, once too many were late; the outcomes are then incomplete
