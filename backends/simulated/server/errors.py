"""vLLM's error bodies. Its `code` is the HTTP status, and it spells `type` in several ways."""

from typing import Any

Json = dict[str, Any]

_TYPES = {
    400: "BadRequestError",
    404: "NotFoundError",
    500: "InternalServerError",
    503: "Service Unavailable",
}
_MALFORMED = "Bad Request"


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, kind: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.kind = kind or _TYPES.get(status, _TYPES[500 if status >= 500 else 400])

    def body(self, path: str = "") -> Json:
        # A malformed body is refused before any route's own code runs, so always in OpenAI's shape.
        if path == "/v1/messages" and self.kind != _MALFORMED:
            return {"type": "error", "error": {"type": self.kind, "message": self.message}}
        return {
            "error": {"message": self.message, "type": self.kind, "param": self.param, "code": self.status}
        }


def malformed(problem: str, param: str | None) -> ApiError:
    return ApiError(400, f"1 validation error:\n  {problem}", param, _MALFORMED)


def bad_value(message: str, param: str, value: object = None) -> ApiError:
    where = f"parameter={param}" if value is None else f"parameter={param}, value={value}"
    return ApiError(400, f"{message} ({where})", param)
