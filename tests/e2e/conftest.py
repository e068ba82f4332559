from contextlib import ExitStack

import pytest

from backends.simulated import SimulatedServer
from tests.e2e.harness import Gateway


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def simulated(cleanup):
    """Starts simulated servers, which answer at once unless given a `time_scale`."""
    return lambda **options: cleanup.enter_context(SimulatedServer(**{"time_scale": 0, **options}))


@pytest.fixture
def serve(cleanup, tmp_path):
    return lambda **config: cleanup.enter_context(Gateway(tmp_path, **config))
