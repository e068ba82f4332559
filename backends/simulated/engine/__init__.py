"""A model of vLLM's scheduler. It reads no clock and does no I/O: the caller gives it the time."""

from backends.simulated.engine.scheduler import Engine
from backends.simulated.engine.sequence import Event, Sequence, Stats
from backends.simulated.engine.timing import Jitter, Padding, Pipeline

__all__ = ["Engine", "Event", "Jitter", "Padding", "Pipeline", "Sequence", "Stats"]
