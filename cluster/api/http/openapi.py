"""The OpenAPI description. FastAPI derives the requests; this adds the answers, the errors and the key."""

from importlib.metadata import PackageNotFoundError, version
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from tandem.cluster.api.protocols import schemas as answers
from tandem.placement.schema.plan import Plan

_ANSWERS: dict[str, Any] = {
    "/v1/completions": answers.Completion,
    "/v1/chat/completions": answers.ChatCompletion,
    "/v1/responses": answers.ModelResponse,
    "/v1/messages": answers.AnswerMessage,
    "/v1/messages/count_tokens": answers.TokenCount,
    "/v1/models": answers.ModelList,
    "/v1/models/{name}": answers.ModelCard,
    "/tokenize": answers.Tokenized,
    "/detokenize": answers.Detokenized,
    "/health": answers.Health,
    "/plan": Plan,
    "/status": dict[str, Any],
}
_HELLO = [{"role": "user", "content": "Hello"}]
_GENERATING = {  # with an example of each
    "/v1/completions": {"prompt": "Once upon a time", "max_tokens": 8},
    "/v1/chat/completions": {"messages": _HELLO, "max_tokens": 8},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 8},
    "/v1/messages": {"messages": _HELLO, "max_tokens": 8},
}
_ERRORS = {
    400: "The request is refused; the message names the cause.",
    401: "The API key is missing or wrong.",
    404: "This server has no model of that name.",
    413: "The body is too large.",
    429: "The queue is full; see Retry-After.",
    500: "The server failed on this request.",
    503: "The server is starting or stopping; see Retry-After.",
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
    "basic": {"type": "http", "scheme": "basic", "description": "The key is the password."},
}
_EVENTS = {
    "schema": {
        "description": "Each of the server-sent events, if `stream` is true.",
        "type": "object",
        "properties": {"event": {"type": "string"}, "data": {"type": "string"}},
        "required": ["data"],
    }
}


def description_of(app: FastAPI, guarded: bool) -> dict[str, Any]:
    description = get_openapi(title=app.title, version=_version(), routes=app.routes)
    (error, *schemas), components = msgspec.json.schema_components(
        [answers.Error, *_ANSWERS.values()], ref_template="#/components/schemas/answer.{name}"
    )
    by_path = dict(zip(_ANSWERS, schemas, strict=True))
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            responses = operation["responses"] = {"200": operation["responses"]["200"]}  # without FastAPI's 422
            if path in by_path:
                responses["200"]["content"] = _json(by_path[path])
            if path in _GENERATING:
                responses["200"]["content"]["text/event-stream"] = _EVENTS
                operation["requestBody"]["content"]["application/json"]["example"] = _GENERATING[path]
            if guarded and path != "/health":
                operation["security"] = [{name: []} for name in _KEYS]
            for status in _failures(path, method, "security" in operation):
                responses[str(status)] = {"description": _ERRORS[status], "content": _json(error)}
    requests = {name: each for name, each in description["components"]["schemas"].items() if "Error" not in name}
    description["components"] = {
        "schemas": requests | {f"answer.{name}": schema for name, schema in components.items()},
        "securitySchemes": _KEYS if guarded else {},
    }
    return description


def _failures(path: str, method: str, guarded: bool) -> list[int]:
    applies = {
        400: method == "post",
        401: guarded,
        404: "{name}" in path,
        413: method == "post",
        429: method == "post",
        500: True,
        503: path in _GENERATING or path == "/health",
    }
    return [status for status in _ERRORS if applies[status]]


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}


def _version() -> str:
    try:
        return version("tandem-serve")
    except PackageNotFoundError:  # run from a folder on the path
        return "unknown"
