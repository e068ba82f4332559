"""A simulated vLLM: an engine with no clock of its own, and an HTTP server around it.

    async with SimulatedServer(time_scale=0, models=["qwen"]) as server:  # or plain `with`, on a thread
        server.inject(ErrorEvent(after_tokens=5, code=500), times=1)      # without `times`: until cleared
        server.configure(models=["qwen", "adapter"], speed=0.5)
        ...                                                               # send requests to server.url
        assert server.requests[-1].ending == "fault"

The keywords are the fields of `Options`, and `server.requests` holds `Received` records.
`python -m backends.simulated --help` runs the same server as a process.
"""

from backends.simulated.engine import Engine, Event, Jitter, Padding, Sequence, Stats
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
    "Received",
    "Reset",
    "Sequence",
    "SimulatedServer",
    "Stall",
    "Stats",
    "Unhealthy",
]
