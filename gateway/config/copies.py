"""`shadow` and a tenant's `capture`: the two ways in which traffic is copied."""

from typing import Literal

from gateway.config.conditions import OneOrMore
from gateway.config.section import Section
from gateway.config.values import BackendName, Count, FolderBytes, Fraction, ModelName, Seconds, TenantName

_WEEK_S = 7 * 86400.0
_GIGABYTE = 2**30


class ShadowConfig(Section):
    to: BackendName
    sample: Fraction = 1.0
    tenant: OneOrMore[TenantName] = ()
    model: OneOrMore[ModelName] = ()  # as the caller named it, or as served
    as_model: ModelName | None = None  # what to ask the candidate for; the served model if absent
    max_in_flight: Count = 64
    timeout: Seconds = 600.0
    keep: Seconds = _WEEK_S
    max_size: FolderBytes = _GIGABYTE

    def covers_tenant(self, name: str) -> bool:
        return not self.tenant or name in self.tenant


class CaptureConfig(Section):
    mode: Literal["text", "shape"] = "shape"
    sample: Fraction = 1.0
    keep: Seconds = _WEEK_S
    max_size: FolderBytes = _GIGABYTE
