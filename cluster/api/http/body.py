"""Reads a request's JSON body, within limits on its size and depth."""

import codecs
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.generation.fields import MAX_CHOICES
from tandem.cluster.api.http.request_log import record_of
from tandem.cluster.text.grammar.json_schema import levels

MAX_BODY_BYTES = 16 * 2**20
MAX_CHAT_BYTES = 64 * 2**20  # A conversation's body may be this large if the rest is images, which agents send again.
MAX_BODY_DEPTH = 128
MAX_BODY_VALUES = 2**18  # Every stream waits while the event loop validates these values.

_MIN_IMAGE_BYTES = 4096


class JsonRoute(APIRoute):
    """A route that parses its body as strict JSON, whatever the Content-Type (`curl -d` declares a form).

    It refuses NaN and lone surrogates, which Python's own parser accepts.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def parse_first(request: Request) -> Response:
            if request.method == "POST":
                request = _ParsedRequest(request, await read_body(request))
            record_of(request.scope).set_response(response := await handler(request))
            return response

        return parse_first


class _ParsedRequest(Request):
    """A request that gives FastAPI a body which is already parsed."""

    def __init__(self, request: Request, content: bytes) -> None:
        super().__init__({**request.scope, "headers": [(b"content-type", b"application/json")]}, request.receive)
        self._content = content
        self._parsed = _parse(content)

    async def body(self) -> bytes:
        return self._content

    async def json(self) -> Any:
        return self._parsed


async def read_body(request: Request) -> bytes:
    announced = request.headers.get("content-length", "")
    is_chat = any(name in request.scope["path"] for name in ("/chat/", "/responses", "/messages"))
    limit = MAX_CHAT_BYTES if is_chat else MAX_BODY_BYTES
    if announced.isdecimal() and float(announced) > limit:
        raise _too_large(f"{limit >> 20} MiB")
    content = bytearray()
    try:
        async for part in request.stream():
            content += part
            if len(content) > limit:
                raise _too_large(f"{limit >> 20} MiB")
    except ClientDisconnect:
        raise ApiError(400, "The client left before it had sent the body.") from None
    return bytes(content)


def _parse(content: bytes) -> dict[str, Any]:
    if len(content) > MAX_BODY_BYTES and len(content) - _image_bytes(content) > MAX_BODY_BYTES:
        raise _too_large(f"{MAX_BODY_BYTES >> 20} MiB, apart from images")
    try:
        parsed = msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        message = f"The body is not valid JSON in UTF-8 (NaN and lone surrogates are not allowed): {error}."
        raise ApiError(400, message, code="invalid_json") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    _check_size({name: value for name, value in parsed.items() if not _holds_token_ids(name, value)})
    return parsed


def _image_bytes(content: bytes) -> int:
    """Count the long strings that lack what JSON's structure is made of, as base64 does, before anything is parsed."""
    total = start = 0
    for _ in range(2 * MAX_BODY_VALUES):
        if (end := content.find(b'"', start)) < 0:
            break
        if end - start > _MIN_IMAGE_BYTES and all(content.find(each, start + 256, end) < 0 for each in b" ,"):
            total += end - start
        start = end + 1
    return total


def _holds_token_ids(name: str, value: object) -> bool:
    """Tell whether a field is a list of token ids, which the limit on values does not count.

    Such lists are long but quick to validate, because validation stops at the first item that is not an id.
    """
    if name not in ("prompt", "tokens") or not isinstance(value, list):
        return False
    return len(value) <= MAX_CHOICES or isinstance(value[0], int)


def _check_size(document: dict[str, Any]) -> None:
    values = 0
    for depth, level in enumerate(levels(document), 1):
        values += sum(map(len, level))
        if values > MAX_BODY_VALUES:
            raise _too_large(f"{MAX_BODY_VALUES:,} values")
        if depth > MAX_BODY_DEPTH:
            raise ApiError(400, f"The body nests more than {MAX_BODY_DEPTH} objects and arrays.", code="invalid_json")


def _too_large(limit: str) -> ApiError:
    return ApiError(413, f"The body holds more than {limit}.", code="request_too_large")
