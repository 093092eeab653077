"""Passes each HTTP request to a replica's own port, and its reply back."""

import asyncio
import re
import socket
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from tandem.cluster.api.errors import ApiError, route_path
from tandem.cluster.api.http.body import read_body
from tandem.cluster.deployments.router.auth import TICKET_HEADER
from tandem.cluster.deployments.router.prefix_hashes import prefix_hashes
from tandem.cluster.deployments.router.replica_set import Peer, Roster

SEAT_HEADER = "x-tandem-replica"

_ONE_REPLICA = re.compile(r"/replicas/([0-9]{1,4})(/.*)")
_CONNECTION_HEADERS = {"connection", "content-length", "expect", "keep-alive", "te", "transfer-encoding", "upgrade"}
_NOT_PASSED = {*_CONNECTION_HEADERS, "date", "server", TICKET_HEADER}
_BUSY = (429, 503)
_MOST_LOSSES = 2  # It may be the request that kills them.
_CONNECT_SECONDS = 5
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Relay:
    """An ASGI application. Make it on the event loop that will run it."""

    def __init__(self, roster: Roster) -> None:
        self.in_flight = 0
        self._roster = roster
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_watchful_socket),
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
            await _while_client_stays(receive, asyncio.create_task(self._pass_on(scope, body, receive, send)))
        except ApiError as error:
            await error.response(scope)(scope, receive, send)
        finally:
            self.in_flight -= 1

    async def _pass_on(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Another replica is tried for as long as the client has been sent nothing."""
        path, root, is_work = route_path(scope), scope.get("root_path", "").rstrip("/"), scope["method"] == "POST"
        beginnings = prefix_hashes(body) if is_work else []
        peers = self._roster.for_work(beginnings) if is_work else self._roster.by_seat()
        if named := _ONE_REPLICA.fullmatch(path):
            path, root = named[2], f"{root}/replicas/{named[1]}"
            peers = [peer for peer in peers if peer.report.seat == int(named[1])]

        answer: Response | None = None
        losses = 0
        for peer in peers:
            try:
                with self._roster.working(peer, beginnings) if is_work else nullcontext():
                    async with self._ask(peer, scope, path, body) as reply:
                        headers = _reply_headers(reply, peer, root)
                        if reply.content_type == "text/event-stream":
                            return await _stream(reply, headers, path, send)
                        answer = Response(await reply.read(), reply.status)
                        answer.raw_headers += headers
                if answer.status_code not in _BUSY:
                    break
            except aiohttp.ClientError as error:
                self._roster.suspect(peer)
                losses += not isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
                if losses == _MOST_LOSSES:
                    break
        if answer is None:
            which = f"Replica {named[1]} is not" if named else "No replica is"
            raise ApiError(503, f"{which} answering. Try again shortly.", code="engine_unavailable")
        await answer(scope, receive, send)

    def _ask(self, peer: Peer, scope: Scope, path: str, body: bytes) -> Any:
        query = quote(scope["query_string"], safe="=&%+")
        url = URL(f"{peer.report.url}/{quote(path.removeprefix('/'))}?{query}".removesuffix("?"), encoded=True)
        given = ((name.decode("latin-1"), value.decode(errors="replace")) for name, value in scope["headers"])
        headers = [(name, value) for name, value in given if name not in _NOT_PASSED and value.isprintable()]
        headers.append((TICKET_HEADER, peer.report.ticket))
        return self._session.request(scope["method"], url, headers=headers, data=body or None, allow_redirects=False)


def _reply_headers(reply: aiohttp.ClientResponse, peer: Peer, root: str) -> list[tuple[bytes, bytes]]:
    headers = [(SEAT_HEADER.encode(), b"%d" % peer.report.seat)]
    for name, value in ((name.lower(), value) for name, value in reply.raw_headers):
        if name.decode() not in _NOT_PASSED:
            headers.append((name, root.encode() + value if name == b"location" and value[:1] == b"/" else value))
    return headers


async def _stream(reply: aiohttp.ClientResponse, headers: Sequence[tuple[bytes, bytes]], path: str, send: Send) -> None:
    """Whole events only, so that an error can follow wherever the replica breaks off."""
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


async def _while_client_stays(receive: Receive, passing: asyncio.Task[None]) -> None:
    """Cancelling closes the connection to the replica, which then drops the request."""

    async def departure() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    leaving = asyncio.create_task(departure())
    try:
        await asyncio.wait([passing, leaving], return_when=asyncio.FIRST_COMPLETED)
        if passing.done():
            passing.result()
    finally:
        passing.cancel()
        leaving.cancel()


def _watchful_socket(address: tuple[Any, ...]) -> socket.socket:
    """A machine that loses power closes no connection."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made
