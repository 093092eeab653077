"""Who may call: the API key, and the web pages that a browser lets through."""

import base64
import hashlib
import hmac
import re
from collections.abc import Iterator, Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tandem.cluster.api.errors import ApiError, route_path

_LOCAL_ORIGIN = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
_PAGES = re.compile(r"(/replicas/[0-9]+)?/(dashboard)?")


def allowing_origins(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Never with credentials: a page must bring the key, and cannot borrow the browser's login to /dashboard."""
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_origin_regex=_LOCAL_ORIGIN if "localhost" in origins else None,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
    )


class RequireKey:
    """Guards every path but /health. It hands `send` on untouched, so it costs a token nothing."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._digest = _digest(key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = route_path(scope)
            if path != "/health" and not any(hmac.compare_digest(_digest(key), self._digest) for key in _keys(scope)):
                # A browser cannot send a bearer token, but it asks its user for a Basic password.
                challenge = 'Basic realm="Tandem", charset="UTF-8"' if _PAGES.fullmatch(path) else "Bearer"
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                error = ApiError(401, message, code="invalid_api_key")
                return await error.response(scope, {"WWW-Authenticate": challenge})(scope, receive, send)
        await self._app(scope, receive, send)


def _digest(key: bytes) -> bytes:
    """Equal lengths, so that comparing does not give the key's length away."""
    return hashlib.sha256(key).digest()


def _keys(scope: Scope) -> Iterator[bytes]:
    headers = dict(scope["headers"])
    if b"x-api-key" in headers:
        yield headers[b"x-api-key"]
    scheme, _, value = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        yield value.strip()
    elif scheme.lower() == b"basic":
        try:
            yield base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return
