"""Forwards each HTTP request to a replica's own port, and streams the response back."""

import asyncio
import hmac
import re
import secrets
import socket
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from yarl import URL

from tandem.cluster.api.errors import ApiError, route_path
from tandem.cluster.api.http.body import read_body
from tandem.cluster.deployments.router.prefix_hashes import prefix_hashes
from tandem.cluster.deployments.router.replica_set import ReplicaSet, ReplicaState

REPLICA_HEADER = "x-tandem-replica"
TOKEN_HEADER = "x-tandem-router-token"

_ONE_REPLICA = re.compile(r"/replicas/([0-9]{1,4})(/.*)")
_CONNECTION_HEADERS = {"connection", "content-length", "expect", "keep-alive", "te", "transfer-encoding", "upgrade"}
_NOT_FORWARDED = {*_CONNECTION_HEADERS, "date", "server", TOKEN_HEADER}
_BUSY = (429, 503)
_MAX_CRASHES = 2  # Retries are limited, because the request itself may be what kills the replicas.
_CONNECT_SECONDS = 5
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3}


class ReverseProxy:
    """The router's ASGI application. Create it on the event loop that will run it."""

    def __init__(self, replica_set: ReplicaSet) -> None:
        self.in_flight = 0
        self._replica_set = replica_set
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_keepalive_socket),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )

    async def close(self) -> None:
        await self._session.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        self.in_flight += 1
        try:
            body = await read_body(Request(scope, receive))
            await _run_until_disconnect(receive, asyncio.create_task(self._forward(scope, body, receive, send)))
        except ApiError as error:
            await error.response(scope)(scope, receive, send)
        finally:
            self.in_flight -= 1

    async def _forward(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Try the replicas in order of preference. A retry is possible until the client has been sent something."""
        path, root, is_post = route_path(scope), scope.get("root_path", "").rstrip("/"), scope["method"] == "POST"
        hashes = prefix_hashes(body) if is_post else []
        replicas = self._replica_set.ranked(hashes) if is_post else self._replica_set.by_index()
        if named := _ONE_REPLICA.fullmatch(path):
            path, root = named[2], f"{root}/replicas/{named[1]}"
            replicas = [replica for replica in replicas if replica.report.index == int(named[1])]

        answer: Response | None = None
        crashes = 0
        for replica in replicas:
            try:
                with self._replica_set.track(replica, hashes) if is_post else nullcontext():
                    async with self._request(replica, scope, path, body) as reply:
                        headers = _response_headers(reply, replica, root)
                        if reply.content_type == "text/event-stream":
                            return await _stream(reply, headers, path, send)
                        answer = Response(await reply.read(), reply.status)
                        answer.raw_headers += headers
                if answer.status_code not in _BUSY:
                    break
            except aiohttp.ClientError as error:
                self._replica_set.mark_unreachable(replica)
                crashes += not isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
                if crashes == _MAX_CRASHES:
                    break
        if answer is None:
            which = f"Replica {named[1]} is not" if named else "No replica is"
            raise ApiError(503, f"{which} answering. Try again shortly.", code="engine_unavailable")
        await answer(scope, receive, send)

    def _request(self, replica: ReplicaState, scope: Scope, path: str, body: bytes) -> Any:
        query = quote(scope["query_string"], safe="=&%+")
        url = URL(f"{replica.report.url}/{quote(path.removeprefix('/'))}?{query}".removesuffix("?"), encoded=True)
        given = ((name.decode("latin-1"), value.decode(errors="replace")) for name, value in scope["headers"])
        headers = [(name, value) for name, value in given if name not in _NOT_FORWARDED and value.isprintable()]
        headers.append((TOKEN_HEADER, replica.report.token))
        return self._session.request(scope["method"], url, headers=headers, data=body or None, allow_redirects=False)


def _response_headers(reply: aiohttp.ClientResponse, replica: ReplicaState, root: str) -> list[tuple[bytes, bytes]]:
    headers = [(REPLICA_HEADER.encode(), b"%d" % replica.report.index)]
    for name, value in ((name.lower(), value) for name, value in reply.raw_headers):
        if name.decode() not in _NOT_FORWARDED:
            headers.append((name, root.encode() + value if name == b"location" and value[:1] == b"/" else value))
    return headers


async def _stream(reply: aiohttp.ClientResponse, headers: Sequence[tuple[bytes, bytes]], path: str, send: Send) -> None:
    """Forward whole server-sent events only, so that an error event can follow if the replica dies midway."""
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    rest = b""
    try:
        async for chunk in reply.content.iter_any():
            events, gap, rest = (rest + chunk).rpartition(b"\n\n")
            if gap:
                await send({"type": "http.response.body", "body": events + gap, "more_body": True})
    except aiohttp.ClientError:
        error = ApiError(500, "The replica stopped in the middle of this reply.", code="replica_lost")
        body = error.anthropic_body if path.startswith("/v1/messages") else error.body
        rest = b"event: error\ndata: %b\n\n" % msgspec.json.encode(body)
    await send({"type": "http.response.body", "body": rest})


async def _run_until_disconnect(receive: Receive, forwarding: asyncio.Task[None]) -> None:
    """Run the task until the client disconnects. Cancelling it makes the replica abort the request."""

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    disconnected = asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait([forwarding, disconnected], return_when=asyncio.FIRST_COMPLETED)
        if forwarding.done():
            forwarding.result()
    finally:
        forwarding.cancel()
        disconnected.cancel()


def _keepalive_socket(address: tuple[Any, ...]) -> socket.socket:
    """Create a socket with TCP keepalive, because a machine that loses power does not close its connections."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        made.setsockopt(socket.IPPROTO_TCP, name, value)
    return made


class RequireRouterToken:
    """ASGI middleware that requires a random token, which the replica tells only to the router.

    It guards the replica's own port. Other machines may reach that port, and the API may have no key.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.token = secrets.token_hex(16)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        shown = dict(scope["headers"]).get(TOKEN_HEADER.encode(), b"")
        if hmac.compare_digest(shown, self.token.encode()):
            return await self._app(scope, receive, send)
        refusal = ApiError(403, "This port is for Tandem's router. Use the server's own address.")
        await refusal.response(scope)(scope, receive, send)
