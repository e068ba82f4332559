"""How long one routing decision takes: `Dispatcher.submit`, from the filters to the counted placement."""

from collections import deque
from random import Random
from statistics import median
from time import perf_counter_ns

from backends.catalog.priors import REFERENCE_GPU, REFERENCE_TPU
from gateway.reports.wording import Block, Table
from loadtest.routing_bench.fleets import GPU_NANO_PER_HOUR, TPU_NANO_PER_HOUR
from policies.dispatcher import Dispatcher, Placement
from policies.job import Job
from policies.prefix_index import Prefix
from policies.profile import Shape
from policies.replica import Replica, State
from policies.settings import RoutingSettings, TenantTerms
from policies.tariff import Tariff

_FLEET_SIZES = (2, 8, 64, 500)
_DECISIONS = 3000
_RUNNING_PER_BACKEND = 30
_REQUESTS_PER_S_PER_BACKEND = 4.0
_BLOCK_ENDS = range(256, 2**20, 256)


def decision_times() -> list[Block]:
    rows: list[tuple[object, ...]] = []
    for size in _FLEET_SIZES:
        plain_us, prefixed_us = (decision_us(size, with_prefix) for with_prefix in (False, True))
        rows.append((size, f"{plain_us:.1f}", f"{prefixed_us:.1f}", f"{prefixed_us / size:.2f}"))
    return [
        f"Median time of a decision, with {_RUNNING_PER_BACKEND} requests running on each backend",
        Table(("backends", "µs", "µs with prefix look-up", "of those, a backend"), rows),
    ]


def decision_us(size: int, with_prefix: bool) -> float:
    kinds = (Tariff(REFERENCE_TPU, 0.05, TPU_NANO_PER_HOUR), Tariff(REFERENCE_GPU, 0.05, GPU_NANO_PER_HOUR))
    dispatcher, random, tenant = Dispatcher(RoutingSettings(), Random(0)), Random(0), TenantTerms("default")
    dispatcher.set_fleet(Replica(str(n), kinds[n % 2], {"m": None}, state=State.READY) for n in range(size))
    running: deque[Placement] = deque()
    times_ns = []
    for number in range(_RUNNING_PER_BACKEND * size + _DECISIONS):
        now_s = number / (_REQUESTS_PER_S_PER_BACKEND * size)
        shape = Shape(random.randint(300, 2000), random.randint(50, 400))
        hashes = [random.getrandbits(32) for _ in range(shape.input_tokens // _BLOCK_ENDS.step)]
        prefix = Prefix(hashes, _BLOCK_ENDS) if with_prefix else None
        job = Job(("m",), shape, shape.input_tokens, tenant, now_s, prefix=prefix)
        started_ns = perf_counter_ns()
        found = dispatcher.submit(job, now_s)
        times_ns.append(perf_counter_ns() - started_ns)
        if isinstance(found, Placement):
            dispatcher.first_token(found, now_s)
            running.append(found)
        else:
            dispatcher.withdraw(job)
        if len(running) > _RUNNING_PER_BACKEND * size:
            dispatcher.ended(running.popleft(), now_s)
    return median(times_ns[-_DECISIONS:]) / 1000
