"""/v1/messages, Anthropic's dialect."""

from backends.simulated.server.errors import ApiError, Json
from backends.simulated.server.replies.base import StreamableReply, Usage, named_event
from backends.simulated.server.text import FinishReason

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens"}


class MessagesReply(StreamableReply):
    terminator = named_event({"type": "message_stop"})

    def whole(self, usage: Usage) -> Json:
        answer = self.job.answers[0]
        message = self._message(
            [{"type": "text", "text": answer.text()}], _STOP_REASONS[answer.finish_reason]
        )
        return message | self._final_usage(usage)

    def opening(self) -> bytes:
        usage = self._usage_field({"input_tokens": self.job.prompts[0].tokens, "output_tokens": 0})
        message = {**self._message([], None), "stop_sequence": None, **usage}
        block = {"type": "content_block_start", "content_block": {"type": "text", "text": ""}, "index": 0}
        return named_event({"type": "message_start", "message": message}) + named_event(block)

    def delta(self, index: int, text: str, tokens_so_far: int, finish_reason: FinishReason | None) -> bytes:
        if not text:
            return b""
        return named_event(
            {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}, "index": 0}
        )

    def closing(self, usage: Usage) -> bytes:
        stop = {"stop_reason": _STOP_REASONS[self.job.answers[0].finish_reason], "stop_sequence": None}
        return named_event({"type": "content_block_stop", "index": 0}) + named_event(
            {"type": "message_delta", "delta": stop, **self._final_usage(usage)}
        )

    def failure(self, error: ApiError) -> bytes:
        # vLLM loses the status here: even the caller's own mistake is an `internal_error`.
        return named_event({"type": "error", "error": {"type": "internal_error", "message": error.message}})

    def _message(self, content: list[Json], stop_reason: str | None) -> Json:
        return {
            "id": f"chatcmpl-{self.job.id}",
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self.job.model,
            "stop_reason": stop_reason,
        }

    def _final_usage(self, usage: Usage) -> Json:
        counts = {"input_tokens": usage.prompt_tokens, "output_tokens": usage.output_tokens}
        if self.job.options.prompt_tokens_details:
            # In this dialect the three input counts do not overlap.
            counts["input_tokens"] -= usage.cached_tokens + usage.newly_cached_tokens
            counts["cache_creation_input_tokens"] = usage.newly_cached_tokens
            counts["cache_read_input_tokens"] = usage.cached_tokens
        return self._usage_field(counts)
