"""What the routes' replies have in common."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import msgspec

from backends.simulated.server.errors import ApiError, Json
from backends.simulated.server.jobs import Job
from backends.simulated.server.text import FinishReason

VLLM_VERSION = "0.32.0"


class Usage(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    newly_cached_tokens: int = 0


class Reply(ABC):
    def __init__(self, job: Job) -> None:
        self.job = job

    @abstractmethod
    def whole(self, usage: Usage) -> Json:
        """The body of a reply that is not streamed."""

    def _usage_field(self, usage: Json | None) -> Json:
        return {"usage": usage} if self.job.options.usage else {}


class StreamableReply(Reply):
    """A stream is `accepted`, `opening`, deltas, `closing` and `terminator`, in that order."""

    terminator = b""
    reports_engine_errors = True  # otherwise vLLM just closes the connection

    def accepted(self) -> bytes:
        """What is sent before the request is scheduled."""
        return b""

    def opening(self) -> bytes:
        """What comes with the first token, ahead of it."""
        return b""

    @abstractmethod
    def delta(self, index: int, text: str, tokens_so_far: int, finish_reason: FinishReason | None) -> bytes:
        """More of one choice."""

    @abstractmethod
    def closing(self, usage: Usage) -> bytes:
        """What follows the last token."""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """The rest of a stream that has failed."""


def data_event(payload: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def named_event(payload: Json) -> bytes:
    return b"event: %b\n%b" % (payload["type"].encode(), data_event(payload))


def nulls(names: str) -> Json:
    return dict.fromkeys(names.split())


def token_counts(prompt_tokens: int, output_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + output_tokens,
        "completion_tokens": output_tokens,
    }
