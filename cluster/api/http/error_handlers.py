"""Turns every exception into an error response in the API's own format."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tandem.cluster.api.errors import ApiError, invalid, route_path


def add_error_handlers(app: FastAPI) -> None:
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
