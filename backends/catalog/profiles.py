"""Named profiles: one for each sweep of a model on a replica."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from backends.catalog.hardware import HARDWARE
from backends.catalog.sweeps import SWEEPS, KvBasis, Row, Sweep
from policies.profile import Profile
from policies.room import USUAL_MAX_SEQS

MAX_SEQS = USUAL_MAX_SEQS
CHUNK_TOKENS = 2048  # of priors and estimates; a sweep has its own


class NamedProfile(Struct, frozen=True):
    name: str
    hardware: str
    chips: int
    profile: Profile
    basis: Literal["fitted", "estimated"]
    kv_basis: KvBasis
    credit: str
    mean_error_pct: float | None  # on request latency; None if it is not a fit
    worst_error_pct: float | None
    max_concurrency: int  # the measured range, beyond which the profile is extrapolated
    max_input_tokens: int
    caveat: str
    is_stock_model: bool


def _named_profile(sweep: Sweep, row: Row) -> NamedProfile:
    base_ms, prefill_us, decode_seq_us, kv_token_ns, attention_pair_ns = row.coefficients
    memory_gb = HARDWARE[row.hardware].memory_gb * row.chips
    kv_tokens, kv_basis = row.kv_tokens or (sweep.size.estimate_kv_tokens(memory_gb), "estimated")
    mean_error_pct, worst_error_pct = row.error_pct or (None, None)
    return NamedProfile(
        name=f"{sweep.name}-{row.hardware}-{row.chips}",
        hardware=row.hardware,
        chips=row.chips,
        profile=Profile(
            base_s=base_ms / 1e3,
            per_prefill_token_s=prefill_us / 1e6,
            per_decode_seq_s=decode_seq_us / 1e6,
            per_kv_token_s=kv_token_ns / 1e9,
            per_attention_pair_s=attention_pair_ns / 1e9,
            kv_tokens=kv_tokens,
            max_seqs=sweep.max_seqs or MAX_SEQS,
            chunk_tokens=sweep.chunk_tokens,
        ),
        basis="fitted" if row.error_pct else "estimated",
        kv_basis=kv_basis,
        credit=sweep.credit,
        mean_error_pct=mean_error_pct,
        worst_error_pct=worst_error_pct,
        max_concurrency=row.max_concurrency,
        max_input_tokens=row.max_input_tokens,
        caveat=sweep.caveat,
        is_stock_model=sweep.is_stock_model,
    )


PROFILES: Mapping[str, NamedProfile] = {
    named.name: named for named in (_named_profile(sweep, row) for sweep in SWEEPS for row in sweep.rows)
}
