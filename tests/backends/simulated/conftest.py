import asyncio
import logging

import httpx
import pytest

from backends.simulated import SimulatedServer


@pytest.fixture
async def serve(caplog):
    """Starts servers, instant by default, each with a client. Anything that they log fails the test."""
    started = []

    async def start(**options):
        server = SimulatedServer(**{"time_scale": 0, **options})
        await server.start()
        # There is no TLS here, and loading certificates would take longer than the test.
        started.append((server, httpx.AsyncClient(base_url=server.url, verify=False, trust_env=False)))
        return started[-1]

    yield start
    for server, client in started:
        await client.aclose()
        await server.stop()
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING] == []


@pytest.fixture
def eventually():
    async def wait(condition):
        for _ in range(2000):
            if condition():
                return
            await asyncio.sleep(0.005)
        pytest.fail("the condition never held")

    return wait
