"""Tracks the replicas that have reported, and ranks them for each request."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

REPORT_SECONDS = 1.0

_SILENT_SECONDS = 5.0  # A replica that has been silent for this long is tried last.
_GONE_SECONDS = 30.0
_MAX_PREFIXES = 1 << 16


@dataclass(frozen=True)
class ReplicaReport:
    """What a replica tells the router about itself."""

    index: int
    url: str
    token: str = field(repr=False)  # The token gives access to `url`, and is new at each start.
    ready: bool
    parallel: int


@dataclass(eq=False)
class ReplicaState:
    """The router's view of one replica."""

    report: ReplicaReport
    reported_at: float
    in_flight: int = 0
    last_request: int = 0


class ReplicaSet:
    """The known replicas, and an LRU map from prefix hashes to the replica that last served them."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._replicas: dict[int, ReplicaState] = {}
        self._prefix_owners: OrderedDict[bytes, ReplicaState] = OrderedDict()
        self._num_requests = 0

    def update(self, report: ReplicaReport) -> None:
        replica = self._replicas.get(report.index)
        if replica and replica.report.token == report.token:
            replica.report, replica.reported_at = report, self._clock()
        else:
            self._replicas[report.index] = ReplicaState(report, self._clock())

    def mark_unreachable(self, replica: ReplicaState) -> None:
        """Rank the replica last until its next report."""
        replica.reported_at = min(replica.reported_at, self._clock() - _SILENT_SECONDS)

    def by_index(self) -> list[ReplicaState]:
        """Return the replicas in index order, with the ready ones first."""
        known = (replica for replica in self._replicas.values() if self._clock() - replica.reported_at < _GONE_SECONDS)
        return sorted(known, key=lambda replica: (not self._is_ready(replica), replica.report.index))

    def ranked(self, hashes: Sequence[bytes]) -> list[ReplicaState]:
        """Rank the replicas for a request.

        Ready ones with a free slot come first. Among those, the one that has the longest prefix wins, then the least
        loaded.
        """
        owner = next((self._prefix_owners[each] for each in reversed(hashes) if each in self._prefix_owners), None)

        def rank(replica: ReplicaState) -> tuple[int, ...]:
            is_full = replica.in_flight >= replica.report.parallel
            return not self._is_ready(replica), is_full, replica is not owner, replica.in_flight, replica.last_request

        return sorted(self.by_index(), key=rank)

    @contextmanager
    def track(self, replica: ReplicaState, hashes: Sequence[bytes]) -> Iterator[None]:
        """Count a request as in flight on a replica, and record that the replica has its prefix.

        Only the whole request's hash is recorded. Otherwise all conversations with one system prompt would go to one
        replica.
        """
        if hashes:
            self._prefix_owners[hashes[-1]] = replica
            self._prefix_owners.move_to_end(hashes[-1])
            if len(self._prefix_owners) > _MAX_PREFIXES:
                self._prefix_owners.popitem(last=False)
        self._num_requests += 1
        replica.in_flight, replica.last_request = replica.in_flight + 1, self._num_requests
        try:
            yield
        finally:
            replica.in_flight -= 1

    def _is_ready(self, replica: ReplicaState) -> bool:
        return replica.report.ready and self._clock() - replica.reported_at < _SILENT_SECONDS
