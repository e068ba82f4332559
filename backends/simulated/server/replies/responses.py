"""/v1/responses."""

import secrets
from itertools import count

from backends.simulated.server.bodies import ResponsesBody
from backends.simulated.server.errors import ApiError, Json
from backends.simulated.server.jobs import Job
from backends.simulated.server.replies.base import StreamableReply, Usage, named_event, nulls
from backends.simulated.server.text import FinishReason


class ResponsesReply(StreamableReply):
    reports_engine_errors = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._id = job.body.request_id or f"resp_{secrets.token_hex(8)}"  # this route ignores X-Request-Id
        self._sequence_numbers = count()
        self._item_id = f"msg_{secrets.token_hex(8)}"
        self._place = {"content_index": 0, "item_id": self._item_id, "output_index": 0}

    def whole(self, usage: Usage) -> Json:
        answer = self.job.answers[0]
        cut_short = answer.finish_reason == "length"
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "cache_write_tokens": usage.newly_cached_tokens,
                "input_tokens_per_turn": [],
                "cached_tokens_per_turn": [],
            },
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {
                "reasoning_tokens": 0,
                "tool_output_tokens": 0,
                "output_tokens_per_turn": [],
                "tool_output_tokens_per_turn": [],
            },
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
        return {
            **self._in_progress(),
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": [self._item("completed", [_part(answer.text())])],
            "status": "incomplete" if cut_short else "completed",
            **self._usage_field(counts),
        }

    def accepted(self) -> bytes:
        response = self._in_progress()
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def opening(self) -> bytes:
        item = self._event("output_item.added", item=self._item("in_progress", []), output_index=0)
        return item + self._event("content_part.added", **self._place, part=_part("") | {"logprobs": []})

    def delta(self, index: int, text: str, tokens_so_far: int, finish_reason: FinishReason | None) -> bytes:
        return self._event("output_text.delta", **self._place, delta=text, logprobs=[]) if text else b""

    def closing(self, usage: Usage) -> bytes:
        response = self.whole(usage)
        item = response["output"][0]
        part = item["content"][0]
        return (
            self._event("output_text.done", **self._place, logprobs=[], text=part["text"])
            + self._event("content_part.done", **self._place, part=part)
            + self._event("output_item.done", item=item, output_index=0)
            + self._event("completed", response=response)  # even when its status is `incomplete`
        )

    def failure(self, error: ApiError) -> bytes:
        """OpenAI's error event, for an injected fault. vLLM itself sends none."""
        number = next(self._sequence_numbers)
        details = {"code": error.status, "message": error.message, "param": error.param}
        return named_event({"type": "error", **details, "sequence_number": number})

    def _event(self, name: str, **fields: object) -> bytes:
        return named_event(
            {**fields, "sequence_number": next(self._sequence_numbers), "type": f"response.{name}"}
        )

    def _item(self, status: str, content: list[Json]) -> Json:
        return {
            "id": self._item_id,
            "content": content,
            "role": "assistant",
            "status": status,
            "type": "message",
            "phase": None,
        }

    def _in_progress(self) -> Json:
        job, body = self.job, self.job.body
        assert isinstance(body, ResponsesBody)
        return {
            "id": self._id,
            "created_at": job.created,
            "incomplete_details": None,
            "instructions": body.instructions,
            "metadata": None,
            "model": job.model,
            "object": "response",
            "output": [],
            "parallel_tool_calls": True,
            "temperature": 1.0 if body.temperature is None else body.temperature,
            "tool_choice": "auto" if body.tools else "none",
            "tools": body.tools or [],
            "top_p": 1.0,
            "background": False,
            "max_output_tokens": job.max_tokens,
            **nulls("max_tool_calls previous_response_id prompt reasoning"),
            "service_tier": "auto",
            "status": "in_progress",
            **nulls("text top_logprobs"),
            "truncation": "disabled",
            **self._usage_field(None),
            "user": None,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            **nulls("kv_transfer_params ec_transfer_params input_messages output_messages"),
        }


def _part(text: str) -> Json:
    return {"annotations": [], "text": text, "type": "output_text", "logprobs": None}
