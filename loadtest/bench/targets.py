"""The proxies under test: how each is started, and what it must have finished before it is measured."""

import asyncio
import json
import secrets
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from sqlalchemy import func, select

from gateway.ledger import schema
from gateway.ledger.database import Database
from gateway.ledger.errors import LedgerError
from loadtest.bench import BenchError
from loadtest.bench.client import Endpoint
from loadtest.bench.processes import free_ports, running

_CATCH_UP_LIMIT_S = 30.0
_POLL_S = 0.1


class Target(ABC):
    name: str
    ready_path: bytes
    api: Endpoint
    metrics: Endpoint

    @abstractmethod
    def prepare(self, upstream_urls: Sequence[str], folder: Path) -> list[str]:
        """Write any files that it needs into `folder`, and return its command."""

    async def catch_up(self, requests: int) -> None:
        """Wait for work that it put off, so that its CPU time is counted. `requests` is the total so far."""
        return

    async def verify(self, requests: int) -> str | None:
        """Check its own record of the run. Returns what was checked."""
        return None


class VllmRouter(Target):
    name = "vllm-router"
    ready_path = b"/health"

    def __init__(self, program: Path) -> None:
        self._program = program
        self.api, self.metrics = (Endpoint(port, secrets.token_hex(16)) for port in free_ports(2))

    def prepare(self, upstream_urls: Sequence[str], folder: Path) -> list[str]:
        return [
            *(str(self._program), "--host", "127.0.0.1", "--port", str(self.api.port)),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(self.metrics.port)),
            *("--log-level", "warning", "--worker-startup-check-interval", "1"),
            *("--worker-urls", *upstream_urls),
        ]


class Farebox(Target):
    name = "farebox"
    ready_path = b"/readyz"

    def __init__(self, data_dir: Path = Path("data")) -> None:
        (port,) = free_ports(1)
        self.api, self.metrics, self.admin = (Endpoint(port, secrets.token_hex(16)) for _ in range(3))
        self._data_dir = data_dir

    def prepare(self, upstream_urls: Sequence[str], folder: Path) -> list[str]:
        self._folder = folder
        tpu_url, gpu_url = upstream_urls
        config = {
            "listen": f"127.0.0.1:{self.api.port}",
            "data_dir": str(self._data_dir),
            "log_level": "warning",
            "admin_key": self.admin.key,
            "metrics_key": self.metrics.key,
            "backends": [
                {"name": "tpu", "url": tpu_url, "hardware": "tpu-v6e", "usd_per_hour": "5.40"},
                {"name": "gpu", "url": gpu_url, "hardware": "h100", "usd_per_hour": "7.98"},
            ],
            "tenants": [{"name": "bench", "keys": [self.api.key]}],
        }
        (folder / "farebox.yaml").write_text(json.dumps(config, indent=2))
        return self._command("serve")

    async def catch_up(self, requests: int) -> None:
        # It only reads the database: `farebox report` would do the writer's work for it, uncounted.
        ended_us = time.time_ns() // 1000
        stored = select(func.count()).select_from(schema.requests)
        unsettled = select(func.count()).where(schema.unsettled.c.start_us < ended_us)
        deadline_s = time.monotonic() + _CATCH_UP_LIMIT_S
        with closing(Database(self._folder / self._data_dir)) as database:
            while time.monotonic() < deadline_s:
                await asyncio.sleep(_POLL_S)
                # Just after the start, the writer may not have made the tables yet.
                with suppress(LedgerError), database.reading() as connection:
                    if (connection.scalar(stored) or 0) >= requests and not connection.scalar(unsettled):
                        return
        raise BenchError(
            f"the ledger had not stored and settled {requests:,} requests in {_CATCH_UP_LIMIT_S:g} s"
        )

    async def verify(self, requests: int) -> str:
        command = [*self._command("report"), "--format", "json"]
        async with running(command, self._folder / "log", piped=True) as process:
            output, _ = await process.communicate()
        if process.returncode:
            raise BenchError(f"`farebox report` exited with {process.returncode}")
        recorded = sum(row["requests"] for row in json.loads(output)["rows"])
        if recorded != requests:
            raise BenchError(f"{requests:,} requests were answered, but the ledger has {recorded:,}")
        return f"its ledger has one row for each of {requests:,} requests"

    def _command(self, name: str) -> list[str]:
        return [sys.executable, "-m", "farebox", name, "--config", str(self._folder / "farebox.yaml")]
