"""A simulated vLLM: an engine with no clock of its own, and an HTTP server around it.

docs/simulated-vllm.md says how to use it, and how it differs from vLLM.
"""

from backends.simulated.engine import Engine, Event, Jitter, Padding, Pipeline, Sequence, Stats
from backends.simulated.server.control import SimulatedServer
from backends.simulated.server.faults import (
    CleanEnd,
    Delay,
    Drop,
    ErrorEvent,
    Fault,
    HttpError,
    OmitDone,
    Reset,
    Stall,
    Unhealthy,
)
from backends.simulated.server.options import DEFAULT_PROFILE, Options
from backends.simulated.server.wire import Received

__all__ = [
    "DEFAULT_PROFILE",
    "CleanEnd",
    "Delay",
    "Drop",
    "Engine",
    "ErrorEvent",
    "Event",
    "Fault",
    "HttpError",
    "Jitter",
    "OmitDone",
    "Options",
    "Padding",
    "Pipeline",
    "Received",
    "Reset",
    "Sequence",
    "SimulatedServer",
    "Stall",
    "Stats",
    "Unhealthy",
]
