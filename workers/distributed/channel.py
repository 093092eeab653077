"""Authenticated message connections to the leader. Steps and tokens travel on these, never through Ray."""

import os
import secrets
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, Literal

import msgspec

Role = Literal["front", "shard", "draft"]

_CONNECT_SECONDS = 30

encode = msgspec.msgpack.encode


class Rendezvous(msgspec.Struct, frozen=True, kw_only=True):
    """Where the leader listens. Whoever holds this may connect."""

    host: str
    port: int
    store_port: int  # torch.distributed's store; 0 for a single shard
    secret: bytes


def listen_on(host: str) -> socket.socket:
    """On a free port of a numeric address."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def numeric_address(host: str) -> str:
    """Ray keeps a node's address as it was given, which may be a name. IPv4 is preferred."""
    found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


class Channel:
    """One end of a connection. A closed far end raises EOFError or OSError."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = Connection(connected.detach())

    @classmethod
    def connect(cls, rendezvous: Rendezvous, role: Role) -> "Channel":
        link = cls(socket.create_connection((rendezvous.host, rendezvous.port), _CONNECT_SECONDS))
        answer_challenge(link._connection, rendezvous.secret)
        deliver_challenge(link._connection, rendezvous.secret)
        link.send(role)
        link.receive(None)
        return link

    def send(self, message: object) -> None:
        self._connection.send_bytes(encode(message))

    def send_encoded(self, message: bytes) -> None:
        self._connection.send_bytes(message)

    def receive(self, kind: Any, most_bytes: int | None = None) -> Any:
        """A longer message raises OSError, unread."""
        return msgspec.msgpack.decode(self._connection.recv_bytes(most_bytes), type=kind)

    def ready(self, seconds: float | None = 0) -> bool:
        """Whether a message, or the end of the connection, has begun to arrive."""
        return self._connection.poll(seconds)

    def watch(self, seconds: float) -> bool:
        """As `ready`, but awake: a core that has gone to sleep is slow to come back, and its caches are cold."""
        arrivals, until = select.poll(), time.perf_counter() + seconds
        arrivals.register(self, select.POLLIN)
        while not (found := arrivals.poll(0)) and time.perf_counter() < until:
            os.sched_yield()
        return bool(found)

    def set_timeout(self, seconds: float, sends: bool = True) -> None:
        """Make a send or receive that stalls for this long raise OSError. The link is useless after that."""
        timeval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        with socket.fromfd(self.fileno(), socket.AF_INET, socket.SOCK_STREAM) as twin:
            if sends:
                twin.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
            twin.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()


class ChannelServer:
    """Accepts links in the background, for as long as the leader lives, so that a peer can come back."""

    def __init__(self, host: str, admit: Callable[[Role, Channel], None]) -> None:
        self._listener = listen_on(host)
        self._admit = admit
        self.port: int = self._listener.getsockname()[1]
        self.secret = secrets.token_bytes(32)
        threading.Thread(target=self._accept, name="doorway", daemon=True).start()

    def _accept(self) -> None:
        while True:
            connected, _ = self._listener.accept()
            # A caller that says nothing must not keep others out.
            threading.Thread(target=self._greet, args=(Channel(connected),), daemon=True).start()

    def _greet(self, link: Channel) -> None:
        try:
            deliver_challenge(link._connection, self.secret)
            answer_challenge(link._connection, self.secret)
            role = link.receive(Role)
            link.send(None)
            self._admit(role, link)
        except (AuthenticationError, AssertionError, EOFError, OSError, msgspec.DecodeError):
            link.close()
