"""The first release's format of reports, and one that it sent. A rolling upgrade mixes releases."""

from typing import Annotated

from msgspec import Meta, Struct

MOST = 2**60
LONGEST_S = 1e6

Count = Annotated[int, Meta(ge=0, le=MOST)]
Amount = Annotated[float, Meta(ge=0, le=float(MOST))]
Seconds = Annotated[float, Meta(ge=0, le=LONGEST_S)]
Offset = Annotated[float, Meta(ge=-LONGEST_S, le=LONGEST_S)]
_Target = Annotated[float, Meta(gt=0, le=LONGEST_S)]
Targets = tuple[_Target, Seconds, _Target]  # the fields of `LatencyTargets`

# Tenant t has 20,000 tokens in prefill on gpu, with the blocks 1, 2 and 3, and one request held.
REPORT = bytes.fromhex(
    "83a86261636b656e647391dc0016a3677075010100cd4e20000acd4e20cb00000000000000000100cb0000000000000000c3"
    "cb40d3880000000000cb41a7d78400000000cb3f947ae147ae147bcb0000000000000000000000919301020390a774656e61"
    "6e7473919aa16da1740201cb3ffd0e0e4c2f3ec3cb3ffcf3a63be96534cb414e9a08b6f7201500cb402400000000000093cb"
    "4008000000000000cb3f2a36e2eb1c432dcb3fa999999999999aa6636c61696d73919aa3677075a16da17401cb3fc70a3d70"
    "a3d70b6401cb3f752c16df3f9618c2c2"
)


class Timing(Struct, array_like=True, gc=False):
    work: tuple[Amount, Amount, Amount, Amount, Amount, Count] = (0.0, 0.0, 0.0, 0.0, 0.0, 0)
    elapsed_s: Seconds = 0.0
    slack_s: Seconds = 0.0
    began_ago_s: Seconds = 0.0


class BackendNews(Struct, array_like=True, gc=False):
    name: str = ""
    requests: Count = 0
    sequences: Count = 0
    decoding: Count = 0
    prompt_tokens: Count = 0
    decoding_prompt_tokens: Count = 0
    output_tokens: Count = 0
    pending_prefill_tokens: Count = 0
    generated_tokens: Amount = 0.0
    sent: Count = 0
    prefilled: Count = 0
    prefilled_ago_s: Seconds = 0.0
    awaits_first_token: bool = False
    prefill_tokens: Amount = 0.0
    attention_pairs: Amount = 0.0
    sent_ago_s: Seconds = 0.0
    refused_tokens: Amount = 0.0
    first_tokens: Count = 0
    released_tokens: Count = 0
    unchecked_hit_tokens: Count = 0
    prefixes: list[list[int]] = []
    timings: list[Timing] = []


class TenantNews(Struct, array_like=True, gc=False):
    model: str = ""
    name: str = ""
    open: Count = 0
    held: Count = 0
    asked_s: Offset = 0.0
    served_s: Seconds = 0.0
    charged_nano: Amount = 0.0
    answered: Count = 0
    longest_answer_tokens: Amount = 0.0
    targets: Targets | None = None


class Claim(Struct, array_like=True, gc=False):
    backend: str | None = None
    model: str = ""
    tenant: str = ""
    rank: Count = 0
    due_in_s: Offset = 0.0
    input_tokens: Count = 0
    sequences: Count = 0
    prefill_s: Seconds = 0.0
    is_yielding: bool = False
    is_paced: bool = False


class Report(Struct):
    is_whole: bool = False
    backends: list[BackendNews] = []
    tenants: list[TenantNews] = []
    claims: list[Claim] = []
