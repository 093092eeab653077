"""Builds /openapi.json. FastAPI derives the requests, and this module adds the responses, errors and API key."""

from importlib.metadata import PackageNotFoundError, version
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from tandem.cluster.api.protocols import schemas
from tandem.placement.schema.plan import Plan

_RESPONSE_TYPES: dict[str, Any] = {
    "/v1/completions": schemas.Completion,
    "/v1/chat/completions": schemas.ChatCompletion,
    "/v1/responses": schemas.ModelResponse,
    "/v1/messages": schemas.MessageResponse,
    "/v1/messages/count_tokens": schemas.TokenCount,
    "/v1/models": schemas.ModelList,
    "/v1/models/{name}": schemas.ModelCard,
    "/models/load": dict[str, bool],
    "/models/unload": dict[str, bool],
    "/v1/embeddings": schemas.EmbeddingList,
    "/embedding": list[schemas.NativeEmbedding],
    "/completion": schemas.NativeCompletion | list[schemas.NativeCompletion],
    "/infill": schemas.NativeCompletion | list[schemas.NativeCompletion],
    "/apply-template": schemas.AppliedTemplate,
    "/props": schemas.Props,
    "/tokenize": schemas.Tokenized,
    "/detokenize": schemas.Detokenized,
    "/health": schemas.Health,
    "/plan": Plan,
    "/status": dict[str, Any],
}
_HELLO = [{"role": "user", "content": "Hello"}]
_GENERATING = {  # These are the generating routes, each with an example request.
    "/v1/completions": {"prompt": "Once upon a time", "max_tokens": 8},
    "/v1/chat/completions": {"messages": _HELLO, "max_tokens": 8},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 8},
    "/v1/messages": {"messages": _HELLO, "max_tokens": 8},
    "/completion": {"prompt": "Once upon a time", "n_predict": 8},
    "/infill": {"input_prefix": "def add(a, b):\n", "input_suffix": "\n", "n_predict": 8},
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


def openapi_schema(app: FastAPI, needs_key: bool) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=_version(), routes=app.routes)
    (error, *bodies), components = msgspec.json.schema_components(
        [schemas.Error, *_RESPONSE_TYPES.values()], ref_template="#/components/schemas/response.{name}"
    )
    by_path = dict(zip(_RESPONSE_TYPES, bodies, strict=True))
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            responses = operation["responses"] = {"200": operation["responses"]["200"]}  # This drops FastAPI's 422.
            if path in by_path:
                responses["200"]["content"] = _json(by_path[path])
            if path in _GENERATING:
                responses["200"]["content"]["text/event-stream"] = _EVENTS
                operation["requestBody"]["content"]["application/json"]["example"] = _GENERATING[path]
            if needs_key and path != "/health":
                operation["security"] = [{name: []} for name in _KEYS]
            for status in _error_statuses(path, method, "security" in operation):
                responses[str(status)] = {"description": _ERRORS[status], "content": _json(error)}
    requests = {name: each for name, each in document["components"]["schemas"].items() if "Error" not in name}
    document["components"] = {
        "schemas": requests | {f"response.{name}": schema for name, schema in components.items()},
        "securitySchemes": _KEYS if needs_key else {},
    }
    return document


def _error_statuses(path: str, method: str, needs_key: bool) -> list[int]:
    statuses = [400, 404, 413, 429, 500, 503] if method == "post" else [500]
    takes_model = "{name}" in path or path in ("/plan", "/props", "/status", "/metrics")
    others = {400: path == "/props", 401: needs_key, 404: takes_model, 503: path == "/health"}
    return sorted(statuses + [status for status, applies in others.items() if applies])


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}


def _version() -> str:
    try:
        return version("tandem-serve")
    except PackageNotFoundError:  # Tandem runs from a source folder.
        return "unknown"
