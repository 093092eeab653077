"""An HTTP port that a replica or the router opens itself, to bypass Serve's proxy.

Through the proxy, every chunk of a stream is a Ray message. Serve's direct ingress avoids that too, but it leaves the
proxy open on a second port, and cannot rebind a port until a minute after its last connection.
"""

import asyncio
import errno
import ipaddress
import socket

from starlette.types import ASGIApp

from tandem.cluster.errors import ConfigError

UNREAD_SECONDS = 120  # A client that reads nothing of its response for this long is dropped.

_KEEP_ALIVE_SECONDS = 90  # This exceeds clients' own limits, so that the client closes an idle connection.
_DRAIN_SECONDS = 5


def bind(host: str, port: int) -> socket.socket:
    """Return a listening socket, preferring IPv4. Raise ConfigError if the address cannot be used."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"port {port} on {host} is in use; stop what holds it, or choose another port") from None
        raise ConfigError(f"cannot listen on {host}, port {port}: {str(error.strerror).partition(' (')[0]}") from None
    except UnicodeError:
        raise ConfigError(f"{host!r} is not a host name") from None


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


class Listener:
    """Serves an ASGI application with uvicorn on the running event loop."""

    def __init__(self, app: ASGIApp, host: str, port: int) -> None:
        import uvicorn

        settings = uvicorn.Config(
            app,
            lifespan="off",
            access_log=False,
            log_config=None,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        bound = bind(host, port)
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(UNREAD_SECONDS * 1000))
        self.port: int = bound.getsockname()[1]
        self._server = uvicorn.Server(settings)
        self._serving = asyncio.create_task(self._server.serve([bound]))

    async def close(self) -> None:
        self._server.should_exit = True
        await self._serving
