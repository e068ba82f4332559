"""Asking a running gateway for its status, as the command line does."""

import os
from pathlib import Path
from typing import Any

import httpx

from gateway.config.loader import config_path, load_config
from gateway.config.schema import Listen
from gateway.dialects.errors import read_backend_error
from policies.errors import FareboxError, InputError

KEY_VARIABLE = "FAREBOX_ADMIN_KEY"


def local_url(listen: Listen) -> str:
    """Where a program on the same machine reaches the gateway."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen.host, listen.host)
    return f"http://{Listen(host=host, port=listen.port)}"


def locate_gateway(config_file: Path | None, url: str | None) -> tuple[str, str | None]:
    """The gateway's URL and the admin key. A config is needed only for what is not given otherwise."""
    listen, key = Listen(), os.environ.get(KEY_VARIABLE) or None
    if config_file is not None or (url is None and config_path(None).exists()):
        config = load_config(config_file)
        listen = config.listen
        if config.admin_key and not config.admin_key.get_secret_value().startswith("sha256:"):
            key = config.admin_key.get_secret_value()
    if url is None and listen.port == 0:
        raise InputError("the config listens on any free port, so give the gateway's address with --url")
    return (url or local_url(listen)).rstrip("/").removesuffix("/v1"), key


def fetch_status(url: str, key: str | None) -> dict[str, Any]:
    headers = {b"authorization": b"Bearer " + key.strip().encode()} if key else {}
    try:
        reply = httpx.get(f"{url}/farebox/status", headers=headers, timeout=10, trust_env=False)
    except (httpx.UnsupportedProtocol, httpx.InvalidURL):
        raise InputError("--url must look like http://127.0.0.1:8080") from None
    except httpx.HTTPError as error:
        raise FareboxError(f"no gateway answers at {url} ({type(error).__name__}); is it running?") from None
    if reply.status_code in (401, 403):
        raise FareboxError(
            f"{read_backend_error(reply.content).message} Set {KEY_VARIABLE} to the admin key."
        )
    try:
        status = reply.json()
    except ValueError:
        status = None
    if not isinstance(status, dict) or "backends" not in status:
        raise FareboxError(f"{url} answered {reply.status_code}, but is not a Farebox gateway")
    return status
