"""Tenants by key. Only digests of keys are kept."""

import hmac
import os
import secrets
from collections.abc import Collection, Mapping
from hashlib import sha256
from pathlib import Path

from msgspec import Struct

from backends.transport import Headers
from gateway.config.routing import granted_tier, tenant_terms
from gateway.config.schema import ANONYMOUS_TENANT, DEFAULT_TIERS, Config, key_digest
from gateway.dialects.errors import ApiError, bad_request, quoted
from policies.settings import TenantTerms, Tier

# OpenAI's names for `service_tier`, and Anthropic's.
_TIER_BY_NAME: Mapping[str, Tier] = {
    "priority": "priority",
    "default": "default",
    "flex": "flex",
    "scale": "default",
    "standard_only": "default",
}


class Tenant(Struct, frozen=True):
    name: str
    cache_salt: str | None  # None when the config shares the prefix cache
    terms: TenantTerms
    allowed_tiers: Collection[Tier] = DEFAULT_TIERS

    def tier_for(self, service_tier: str | None) -> Tier:
        if service_tier is None or service_tier == "auto":
            return self.terms.tier
        if service_tier not in _TIER_BY_NAME:
            message = f"`service_tier` is {quoted(service_tier)}; use auto, priority, default or flex."
            raise bad_request("invalid_value", message, "service_tier")
        return granted_tier(_TIER_BY_NAME[service_tier], self.allowed_tiers)


class TenantDirectory:
    def __init__(self, config: Config, salt_secret: bytes) -> None:
        def salt(name: str) -> str | None:
            if config.share_prefix_cache:
                return None
            return hmac.digest(salt_secret, name.encode(), "sha256")[:16].hex()

        anonymous = Tenant(ANONYMOUS_TENANT, salt(ANONYMOUS_TENANT), TenantTerms(ANONYMOUS_TENANT))
        self.anonymous = None if config.tenants else anonymous
        self._admin_digest = key_digest(config.admin_key) if config.admin_key else None
        self._metrics_digest = key_digest(config.metrics_key) if config.metrics_key else None
        self._by_digest: dict[bytes, Tenant] = {}
        terms = tenant_terms(config)
        for entry in config.tenants:
            tenant = Tenant(entry.name, salt(entry.name), terms[entry.name], entry.tiers)
            self._by_digest.update(dict.fromkeys(entry.key_digests, tenant))

    def authenticate(self, keys: list[bytes]) -> Tenant:
        tenant = self.anonymous or self.find(keys)
        if tenant is not None:
            return tenant
        if self.is_admin(keys):
            raise unauthorized("The admin key reads data but runs no requests. Use a tenant's key.")
        raise unauthorized("The API key is not valid." if keys else None)

    def find(self, keys: list[bytes]) -> Tenant | None:
        for key in keys:
            if (tenant := self._by_digest.get(sha256(key).digest())) is not None:
                return tenant
        return None

    def is_admin(self, keys: list[bytes]) -> bool:
        return any(sha256(key).digest() == self._admin_digest for key in keys)

    def is_metrics_reader(self, keys: list[bytes]) -> bool:
        return any(sha256(key).digest() == self._metrics_digest for key in keys)


def presented_keys(headers: Headers) -> list[bytes]:
    """Both places are tried, because Anthropic's SDK can fill both with different values."""
    keys = []
    for name, value in headers:
        if name == b"authorization":
            if value[:7].lower() == b"bearer ":
                keys.append(value[7:].lstrip())
        elif name == b"x-api-key":
            keys.append(value)
    return keys[:2]


def unauthorized(message: str | None) -> ApiError:
    message = message or "No API key was given. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
    return ApiError(401, "invalid_api_key", message, headers=[(b"www-authenticate", b"Bearer")])


def load_salt_secret(data_dir: Path) -> bytes:
    """Kept with the ledger, so that a restart does not cost every tenant its prefix cache."""
    path = data_dir / "cache-salt-secret"
    if not path.exists():
        draft = path.with_suffix(f".{secrets.token_hex(4)}")
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(secrets.token_hex(32).encode())
            file.flush()
            os.fsync(file.fileno())
        try:
            path.hardlink_to(draft)  # fails, unlike a rename, if another gateway got there first
        except FileExistsError:
            pass
        except OSError:
            draft.replace(path)  # a file system without hard links
        draft.unlink(missing_ok=True)
    return path.read_bytes()
