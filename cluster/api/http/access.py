"""Access control: the API key, CORS, and the checks that protect a server without a key from web pages."""

import base64
import hashlib
import hmac
import ipaddress
import re
from collections.abc import Iterator, Sequence

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tandem.cluster.api.errors import ApiError, route_path
from tandem.cluster.process.listener import is_loopback

_LOCAL_ORIGIN = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
_PAGES = re.compile(r"(/replicas/[0-9]+)?/(dashboard)?")
# No public DNS server can answer for these names. The last two are how a container reaches its host's loopback.
_LOCAL_NAME = re.compile(r"(.+\.)?localhost|host\.(docker|containers)\.internal")
_LOGIN_PAGE = """<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Tandem</title>
<h1>This server needs its API key</h1>
<p><a href="">Log in</a> with any user name, and with the key as the password.</p>
</html>
"""


def restrict_access(app: Starlette, key: str | None, origins: Sequence[str], host: str | None) -> None:
    """Add the access checks to `app`.

    `host` is the address that clients connect to. It is None behind the router, which has already checked the origin.
    """
    if key:
        app.add_middleware(RequireKey, key=key)
    if origins:  # CORS wraps the key check, because a browser's preflight request carries no key.
        # Credentials are not allowed, so that a page cannot reuse the browser's login to /dashboard.
        local = _LOCAL_ORIGIN if "localhost" in origins else None
        app.add_middleware(
            CORSMiddleware, origins, allow_origin_regex=local, allow_methods=("GET", "POST"), allow_headers=("*",)
        )
    if not key and host is not None and "*" not in origins:
        app.add_middleware(RequireAllowedOrigin, origins=origins, host=host)


class RequireAllowedOrigin:
    """Middleware that refuses requests from other sites' pages, on a server without a key.

    CORS alone only hides the response, and the browser still sends a simple POST. A page that rebinds its DNS name to
    127.0.0.1 counts as the same origin, so a server on loopback also checks the Host header.
    """

    def __init__(self, app: ASGIApp, origins: Sequence[str], host: str) -> None:
        self._app, self._origins, self._checks_host = app, origins, is_loopback(host)
        self._names = {host.lower(), *(_hostname(origin.partition("://")[2]) for origin in origins)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (error := self._refusal(Headers(scope=scope))):
            return await error.response(scope)(scope, receive, send)
        await self._app(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        remedy = "Give the server an API key, or name {} in --cors-origins."
        name, origin = _hostname(headers.get("host", "localhost")), headers.get("origin", "").lower()
        if self._checks_host and not (name in self._names or _LOCAL_NAME.fullmatch(name) or _is_address(name)):
            message = f"The Host header names {name!r}, but this server is on loopback and has no API key. "
            return ApiError(403, message + remedy.format("that address"), code="host_not_allowed")
        is_named = origin in self._origins or ("localhost" in self._origins and re.fullmatch(_LOCAL_ORIGIN, origin))
        if _is_cross_origin(headers) and not is_named:
            message = f"Web pages at {origin!r} may not call this server. "
            return ApiError(403, message + remedy.format("that origin"), code="origin_not_allowed")
        return None


def _hostname(authority: str) -> str:
    return re.sub(r":[0-9]*$", "", authority.lower()).strip("[]").removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_cross_origin(headers: Headers) -> bool:
    """Tell whether a page of another origin sent the request.

    A reverse proxy may rewrite Host, so Sec-Fetch-Site is checked first. No page can set that header.
    """
    if "origin" not in headers or headers.get("sec-fetch-site") == "same-origin":
        return False
    return headers["origin"].lower().partition("://")[2] != headers.get("host", "localhost").lower()


class RequireKey:
    """Middleware that requires the API key on every path but /health. It adds no work for each token."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._digest = _digest(key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = route_path(scope)
            if path != "/health" and not any(hmac.compare_digest(_digest(key), self._digest) for key in _keys(scope)):
                return await _ask_for_key(scope, path)(scope, receive, send)
        await self._app(scope, receive, send)


def _ask_for_key(scope: Scope, path: str) -> Response:
    """A browser cannot send a bearer token, but it asks its user for a Basic password."""
    is_page = _PAGES.fullmatch(path)
    headers = {"WWW-Authenticate": 'Basic realm="Tandem", charset="UTF-8"' if is_page else "Bearer"}
    if is_page and "text/html" in Headers(scope=scope).get("accept", ""):  # The user sees this on cancelling the login.
        return HTMLResponse(_LOGIN_PAGE, 401, headers)
    message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
    return ApiError(401, message, code="invalid_api_key").response(scope, headers)


def _digest(key: bytes) -> bytes:
    """Hash a key to a fixed length, so that the time of a comparison does not reveal the key's length."""
    return hashlib.sha256(key).digest()


def _keys(scope: Scope) -> Iterator[bytes]:
    """Yield the keys that a request presents, in X-API-Key or in Authorization."""
    headers = dict(scope["headers"])
    if b"x-api-key" in headers:
        yield headers[b"x-api-key"]
    scheme, _, value = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        yield value.strip()
    # After a login to /dashboard, the browser adds the password to a form that any other page posts here.
    elif scheme.lower() == b"basic" and not _is_cross_origin(Headers(scope=scope)):
        try:
            yield base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return
