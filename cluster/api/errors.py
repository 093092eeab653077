"""API errors. They have OpenAI's format, except on Anthropic's routes."""

from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}
_RETRY_SECONDS = 2


class ApiError(Exception):
    """An error for the client, with its HTTP status. `details` become extra keys of OpenAI's error object."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None, **details: int
    ) -> None:
        super().__init__(message)
        self.status, self.code, self._details = status, code, details
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code, **details}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        message = str(self)
        if self.code == "context_length_exceeded":  # Claude Code compacts its history when it sees these words.
            message = "prompt is too long: {n_prompt_tokens} tokens > {} maximum".format(
                self._details["n_ctx"] - 1, **self._details
            )
        return {"type": "error", "error": {"type": kind, "message": message, "code": self.code}}

    def response(self, scope: Scope, headers: Mapping[str, str] | None = None) -> Response:
        anthropic = route_path(scope).startswith("/v1/messages")
        if self.status in (429, 503):
            headers = {"Retry-After": str(_RETRY_SECONDS), **(headers or {})}
        elif self.code == "engine_error":  # Clients retry a 500, and this request would crash the engine again.
            headers = {"X-Should-Retry": "false", **(headers or {})}
        return json_response(self.anthropic_body if anthropic else self.body, self.status, headers)


def route_path(scope: Scope) -> str:
    """Return the request's path without the prefix under which the application is mounted."""
    return str(scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")))


def invalid(param: str, message: str) -> ApiError:
    return ApiError(400, message, param=param, code="invalid_value")


def unsupported(param: str, what: str | None = None) -> ApiError:
    message = f"{what or f'`{param}`'} is not supported by this server."
    return ApiError(400, message, param=param, code="unsupported_parameter")


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def add_error_handlers(app: FastAPI) -> None:
    """Turn every exception into an error response in the API's own format."""

    @app.exception_handler(ApiError)
    async def refused(request: Request, error: ApiError) -> Response:
        return error.response(request.scope)

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"][1:]).lstrip(".")
        message = f"Invalid `{param}`: {first['msg'].removeprefix('Value error, ')}."
        return invalid(param, message).response(request.scope)

    @app.exception_handler(HTTPException)
    async def misrouted(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}"
        if route_path(request.scope).startswith("/v1/v1/"):
            message += ". This client adds /v1 itself: take it off the base URL."
        return ApiError(error.status_code, message).response(request.scope, error.headers)

    @app.exception_handler(Exception)
    async def crashed(request: Request, error: Exception) -> Response:
        return ApiError(500, "The server failed on this request. Its log has the cause.").response(request.scope)
