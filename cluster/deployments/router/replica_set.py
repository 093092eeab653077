"""The replicas that have reported, and the order in which to try them for a request."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

REPORT_SECONDS = 1.0

_SILENT_SECONDS = 5.0  # then a replica is tried last
_GONE_SECONDS = 30.0
_MOST_REMEMBERED = 1 << 16


@dataclass(frozen=True)
class Report:
    seat: int
    url: str
    ticket: str = field(repr=False)  # opens that port, and differs at each start
    ready: bool
    parallel: int


@dataclass(eq=False)
class Peer:
    report: Report
    heard_at: float
    in_flight: int = 0
    last_given: int = 0


class Roster:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._peers: dict[int, Peer] = {}
        self._holders: OrderedDict[bytes, Peer] = OrderedDict()
        self._given = 0

    def hear(self, report: Report) -> None:
        peer = self._peers.get(report.seat)
        if peer and peer.report.ticket == report.ticket:
            peer.report, peer.heard_at = report, self._clock()
        else:
            self._peers[report.seat] = Peer(report, self._clock())

    def suspect(self, peer: Peer) -> None:
        """Until its next report."""
        peer.heard_at = min(peer.heard_at, self._clock() - _SILENT_SECONDS)

    def by_seat(self) -> list[Peer]:
        known = (peer for peer in self._peers.values() if self._clock() - peer.heard_at < _GONE_SECONDS)
        return sorted(known, key=lambda peer: (not self._is_ready(peer), peer.report.seat))

    def for_work(self, prefix_hashes: Sequence[bytes]) -> list[Peer]:
        """The one that had the longest prefix, unless the request would queue there and not elsewhere; the idlest."""
        holder = next((self._holders[each] for each in reversed(prefix_hashes) if each in self._holders), None)

        def rank(peer: Peer) -> tuple[int, ...]:
            is_full = peer.in_flight >= peer.report.parallel
            return not self._is_ready(peer), is_full, peer is not holder, peer.in_flight, peer.last_given

        return sorted(self.by_seat(), key=rank)

    @contextmanager
    def working(self, peer: Peer, prefix_hashes: Sequence[bytes]) -> Iterator[None]:
        """Only the whole request is remembered, or every chat with one system prompt would go to one replica."""
        if prefix_hashes:
            self._holders[prefix_hashes[-1]] = peer
            self._holders.move_to_end(prefix_hashes[-1])
            if len(self._holders) > _MOST_REMEMBERED:
                self._holders.popitem(last=False)
        self._given += 1
        peer.in_flight, peer.last_given = peer.in_flight + 1, self._given
        try:
            yield
        finally:
            peer.in_flight -= 1

    def _is_ready(self, peer: Peer) -> bool:
        return peer.report.ready and self._clock() - peer.heard_at < _SILENT_SECONDS
