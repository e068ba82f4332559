"""Request bodies. They are read with pydantic, as vLLM reads them, so the same lax spellings pass."""

import json
from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from backends.simulated.server.errors import ApiError, Json, bad_value, malformed
from backends.simulated.server.text import Prompt, render_conversation
from backends.simulated.server.wire import Received

Prompts = str | list[NonNegativeInt] | list[str] | list[list[NonNegativeInt]]

_SAMPLING_FIELDS = (
    "model stream stream_options temperature top_p n seed stop user max_tokens logprobs logit_bias "
    "frequency_penalty presence_penalty "
)
_TOOL_FIELDS = "tools tool_choice metadata service_tier "
_OPENAI_FIELDS = "parallel_tool_calls store top_logprobs prompt_cache_key safety_identifier "


class Body(BaseModel, ABC):
    standard_fields: ClassVar[str] = ""  # all that a strict server accepts
    ignored_fields: ClassVar[tuple[str, ...]] = ()  # inherited here, but unknown to vLLM on this route

    model: str | None = None
    request_id: str | None = None
    cache_salt: str | None = None
    priority: int = 0

    @classmethod
    def read(cls, request: Received, *, strict: bool = False) -> Self:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise malformed("Unsupported Media Type: Only 'application/json' is allowed", None)
        try:
            fields = json.loads(request.body)
        except (ValueError, RecursionError) as error:
            raise malformed(f"JSON decode error: {error}", f"body.{getattr(error, 'pos', 0)}") from None
        known = fields
        if isinstance(fields, dict):
            known = {name: value for name, value in fields.items() if name not in cls.ignored_fields}
        try:
            body = cls.model_validate(known)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(["body", *map(str, first["loc"])])
            raise malformed(str({"type": first["type"], "loc": place, "msg": first["msg"]}), place) from None
        if strict:
            unknown = sorted(fields.keys() - cls.standard_fields.split())
            if _dig(fields, "stream_options", "continuous_usage_stats") is not None:
                unknown.append("stream_options.continuous_usage_stats")
            if unknown:
                raise ApiError(
                    400, f"Unknown parameter: '{unknown[0]}'.", unknown[0], "invalid_request_error"
                )
        return body

    @abstractmethod
    def prompts(self) -> list[Prompt]:
        """The prompts to run. Raises ApiError if there is none that can be."""


class StreamOptions(BaseModel):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class GenerationBody(Body):
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    stream_interval: Annotated[int, Field(ge=1)] | None = None
    n: int | None = 1
    temperature: float | None = None
    seed: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    natural_tokens: int | None = None  # not vLLM's: an answer's length that no gateway can read

    @abstractmethod
    def output_limit(self) -> tuple[str, int | None]:
        """The field that limits the output, as errors name it, and its value."""

    def json_schema(self) -> object:
        return None


class ChatBody(GenerationBody):
    standard_fields = (
        f"{_SAMPLING_FIELDS}{_TOOL_FIELDS}{_OPENAI_FIELDS}messages max_completion_tokens response_format "
        "reasoning_effort verbosity modalities audio prediction functions function_call web_search_options"
    )

    messages: list[Json]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    tools: list[Json] | None = None
    response_format: Json | None = None
    chat_template: str | None = None

    def prompts(self) -> list[Prompt]:
        if self.chat_template is not None:
            raise ApiError(400, "A request's chat template needs --trust-request-chat-template.")
        return _conversation(None, self.messages, self.tools)

    def output_limit(self) -> tuple[str, int | None]:
        if self.max_completion_tokens is not None:
            return "max_completion_tokens", self.max_completion_tokens
        return "max_tokens", self.max_tokens

    def json_schema(self) -> object:
        return _dig(self.response_format, "json_schema", "schema")


class CompletionBody(GenerationBody):
    standard_fields = f"{_SAMPLING_FIELDS}prompt best_of echo suffix"

    prompt: Prompts | None = None
    max_tokens: int | None = 16

    def prompts(self) -> list[Prompt]:
        if self.prompt is None or self.prompt == "":
            raise bad_value("A prompt must be provided and non-empty.", "prompt")
        return _prompt_list(self.prompt)

    def output_limit(self) -> tuple[str, int | None]:
        return "max_tokens", self.max_tokens


class ResponsesBody(GenerationBody):
    standard_fields = (
        f"{_TOOL_FIELDS}{_OPENAI_FIELDS}model input instructions max_output_tokens max_tool_calls stream "
        "stream_options temperature top_p text reasoning truncation user include background prompt "
        "previous_response_id conversation"
    )
    ignored_fields = ("n", "stream_options", "stream_interval", "min_tokens")

    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] | None = None
    text: Json | None = None
    background: bool | None = False
    previous_response_id: str | None = None

    def prompts(self) -> list[Prompt]:
        if self.background:
            raise ApiError(
                400, "Background mode needs a response store.", "background", "invalid_request_error"
            )
        if self.previous_response_id is not None:
            message = f"Response with id {self.previous_response_id!r} not found."
            raise ApiError(404, message, "response_id", "invalid_request_error")
        if isinstance(self.input, str):
            return _conversation(self.instructions, [{"role": "user", "content": self.input}], self.tools)
        items = [item if "role" in item else {"role": "tool", "content": item} for item in self.input]
        return _conversation(self.instructions, items, self.tools)

    def output_limit(self) -> tuple[str, int | None]:
        return "max_output_tokens", self.max_output_tokens

    def json_schema(self) -> object:
        return _dig(self.text, "format", "schema")


class MessagesBody(GenerationBody):
    standard_fields = (
        f"{_TOOL_FIELDS}model messages max_tokens system stream temperature top_p top_k stop_sequences "
        "thinking output_config"
    )
    ignored_fields = (*ResponsesBody.ignored_fields, "request_id", "priority", "seed", "ignore_eos")

    model: str
    messages: list[Json]
    max_tokens: int
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    output_config: Json | None = None

    def prompts(self) -> list[Prompt]:
        return _conversation(self.system, self.messages, self.tools)

    def output_limit(self) -> tuple[str, int | None]:
        return "max_completion_tokens", self.max_tokens

    def json_schema(self) -> object:
        return _dig(self.output_config, "format", "schema")


class EmbeddingBody(Body):
    standard_fields = "model input encoding_format dimensions user"

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1, le=8192)] | None = None

    def prompts(self) -> list[Prompt]:
        return _prompt_list(self.input)


class TokenizeBody(Body):
    prompt: str | None = None
    messages: list[Json] | None = None
    tools: list[Json] | None = None

    def prompts(self) -> list[Prompt]:
        if self.prompt is not None:
            return [Prompt(self.prompt)]
        if self.messages is None:
            raise malformed("Either prompt or messages is required", "body.prompt")
        return _conversation(None, self.messages, self.tools)


def _conversation(system: object, turns: list[Json], tools: object) -> list[Prompt]:
    if not turns:
        raise ApiError(400, "The conversation is empty. Provide at least one message.")
    for index, turn in enumerate(turns):
        if not isinstance(turn.get("role"), str):
            raise malformed("A message needs a role", f"body.messages.{index}.role")
    opening = [{"role": "system", "content": system}] if system else []
    return [Prompt(render_conversation(opening + turns, tools))]


def _prompt_list(given: Any) -> list[Prompt]:
    if isinstance(given, str) or (given and isinstance(given[0], int)):
        given = [given]
    if not given or not all(given):
        raise ApiError(400, "You must pass at least one prompt, and none may be empty.")
    return [Prompt(each) for each in given]


def _dig(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
