"""/v1/chat/completions and /v1/completions."""

import json
from abc import abstractmethod

from backends.simulated.server.errors import ApiError, Json
from backends.simulated.server.jobs import Job
from backends.simulated.server.replies.base import (
    VLLM_VERSION,
    StreamableReply,
    Usage,
    data_event,
    nulls,
    token_counts,
)
from backends.simulated.server.text import Answer, FinishReason

_FINGERPRINT = f"vllm-{VLLM_VERSION}-simulated"


class _ChoicesReply(StreamableReply):
    terminator = b"data: [DONE]\n\n"

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole_extras: Json
    running_usage_extras: Json

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._head = {
            "id": f"{self.id_prefix}-{job.id}",
            "object": self.chunk_object if job.streamed else self.whole_object,
            "created": job.created,
            "model": job.model,
        }

    @abstractmethod
    def _whole_choice(self, index: int, answer: Answer) -> Json: ...

    @abstractmethod
    def _chunk_choice(self, index: int, text: str, finish_reason: FinishReason | None) -> Json: ...

    @abstractmethod
    def _cache_details(self, usage: Usage) -> Json: ...

    def whole(self, usage: Usage) -> Json:
        details = self._cache_details(usage) if self.job.options.prompt_tokens_details else None
        counts = token_counts(usage.prompt_tokens, usage.output_tokens)
        return {
            **self._head,
            "choices": [self._whole_choice(index, answer) for index, answer in enumerate(self.job.answers)],
            "service_tier": None,
            "system_fingerprint": _FINGERPRINT,
            **self._usage_field(
                {**counts, "prompt_tokens_details": details, "completion_tokens_details": None}
            ),
            **self.whole_extras,
        }

    def delta(self, index: int, text: str, tokens_so_far: int, finish_reason: FinishReason | None) -> bytes:
        chunk = self._chunk(index, self._chunk_choice(index, text, finish_reason), tokens_so_far)
        if finish_reason and not self.job.include_usage:
            chunk["system_fingerprint"] = _FINGERPRINT
        return data_event(chunk)

    def closing(self, usage: Usage) -> bytes:
        if not self.job.include_usage:
            return b""
        counts = token_counts(usage.prompt_tokens, usage.output_tokens)
        if self.job.options.prompt_tokens_details:
            details = self._cache_details(usage)
            counts["prompt_tokens_details"] = {
                key: count for key, count in details.items() if count is not None
            }
        return data_event({**self._head, "choices": [], "usage": counts, "system_fingerprint": _FINGERPRINT})

    def failure(self, error: ApiError) -> bytes:
        # Unlike its other events, vLLM writes this one with spaces.
        return f"data: {json.dumps(error.body())}\n\n".encode() + self.terminator

    def _chunk(self, index: int, choice: Json, tokens_so_far: int) -> Json:
        chunk: Json = {**self._head, "choices": [choice]}
        if self.job.continuous_usage:
            counts = token_counts(self.job.answers[index].prompt.tokens, tokens_so_far)
            chunk["usage"] = counts | self.running_usage_extras
        return chunk


class ChatReply(_ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    whole_extras = nulls(
        "prompt_logprobs prompt_token_ids prompt_text kv_transfer_params ec_transfer_params metrics"
    )
    running_usage_extras = nulls("completion_tokens_details")

    def opening(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(
            data_event(
                self._chunk(index, {"index": index, **role}, 0) | nulls("prompt_token_ids prompt_text")
            )
            for index in range(len(self.job.answers))
        )

    def _whole_choice(self, index: int, answer: Answer) -> Json:
        message = {"role": "assistant", "content": answer.text()}
        return {
            "index": index,
            "message": message | nulls("refusal annotations audio function_call reasoning"),
            "logprobs": None,
            "finish_reason": answer.finish_reason,
            **nulls("stop_reason token_ids routed_experts"),
        }

    def _chunk_choice(self, index: int, text: str, finish_reason: FinishReason | None) -> Json:
        choice: Json = {
            "index": index,
            "delta": {"content": text},
            "logprobs": None,
            "finish_reason": finish_reason,
        }
        if finish_reason:
            choice["stop_reason"] = None
        choice["token_ids"] = None
        return choice

    def _cache_details(self, usage: Usage) -> Json:
        return {
            "cached_tokens": usage.cached_tokens,
            "created_cache_tokens": usage.newly_cached_tokens,
            "multimodal_tokens": None,
        }


class CompletionReply(_ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    whole_extras = nulls("kv_transfer_params ec_transfer_params metrics")
    running_usage_extras = nulls("")

    def _whole_choice(self, index: int, answer: Answer) -> Json:
        choice = {
            "index": index,
            "text": answer.text(),
            "logprobs": None,
            "finish_reason": answer.finish_reason,
        }
        return choice | nulls("stop_reason token_ids prompt_logprobs prompt_token_ids routed_experts")

    def _chunk_choice(self, index: int, text: str, finish_reason: FinishReason | None) -> Json:
        return {
            "index": index,
            "text": text,
            "logprobs": None,
            "finish_reason": finish_reason,
            "stop_reason": None,
            "prompt_token_ids": None,
            "token_ids": None,
        }

    def _cache_details(self, usage: Usage) -> Json:
        return {"cached_tokens": usage.cached_tokens, **nulls("created_cache_tokens multimodal_tokens")}
