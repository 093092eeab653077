"""Replaces NCCL for a tier's small sums, where all its ranks find our own all-reduce right and faster."""

import itertools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tandem.kernels.ops.all_reduce.cuda import (
    MAX_FLOATS,
    AllReduce,
    HostMailboxes,
    Mailboxes,
    PeerMailboxes,
    mailbox_bytes,
    takes,
)
from tandem.kernels.runtime.launch import Launcher
from tandem.kernels.runtime.timing import GpuTimer

log = logging.getLogger(__name__)

T = TypeVar("T")
Sum = Callable[[Tensor], Tensor]

_TRIAL_SECONDS = 2.0
_SERVING_SECONDS = 60.0  # While the engine starts, one rank may be compiling as another waits.
_TIMED_FLOATS = (8 << 10, 48 << 10, 128 << 10, MAX_FLOATS)
_SUMS_IN_A_GRAPH = 8
# Four turns use both letters under both marks. The small sizes leave the later blocks a turn behind.
_CHECKED_FLOATS = (MAX_FLOATS, 4, MAX_FLOATS, 5124, MAX_FLOATS, MAX_FLOATS, MAX_FLOATS)


class StoreGroup:
    """The ranks of a tier, exchanging values through the store. Each must make the same calls."""

    def __init__(self, store: dist.Store, ranks: Sequence[int], rank: int) -> None:
        self.size, self.seat = len(ranks), ranks.index(rank)
        self._store, self._prefix, self._calls = store, f"sums/{ranks[0]}", itertools.count()

    def gather(self, value: Any) -> list[Any]:
        topic = f"{self._prefix}/{next(self._calls)}"
        self._store.set(f"{topic}/{self.seat}", json.dumps(value))
        return [json.loads(self._store.get(f"{topic}/{seat}")) for seat in range(self.size)]

    def attempt(self, action: Callable[[], T]) -> T:
        """Raises `Declined` on every rank if it failed on any."""
        try:
            result, reason = action(), None
        except Exception as error:
            reason = f"rank {self.seat} of the tier: {error}"
        for each in self.gather(reason):
            if each:
                raise Declined(each)
        return result


class Declined(Exception):
    """A transport cannot be used."""


class CustomAllReduce:
    """Gives exactly the sum in rank order, as the usual way does for a decode step, so the two can be mixed."""

    def __init__(self, launch: Launcher, council: StoreGroup, mailboxes: Mailboxes) -> None:
        """Raises `Declined` unless it works on every rank."""
        self.most_floats = MAX_FLOATS
        self._launch, self._council, self._mailboxes = launch, council, mailboxes
        launch.synchronize()  # The driver's calls need the card's context on this thread.
        try:
            own = council.attempt(lambda: mailboxes.create(mailbox_bytes(council.size)))
            names = [bytes.fromhex(name) for name in council.gather(own.hex())]
            self._reduce = council.attempt(lambda: AllReduce(launch, council.seat, mailboxes.open(names, council.seat)))
            mailboxes.unlist()
            self.check()
        except Declined:
            self.close()
            raise

    def takes(self, term: Tensor) -> bool:
        return takes(term) and term.numel() <= self.most_floats

    def __call__(self, term: Tensor) -> Tensor:
        return self._reduce(term, _SERVING_SECONDS, fatal=True)

    def on_trial(self, term: Tensor) -> Tensor:
        return self._reduce(term, _TRIAL_SECONDS, fatal=False)

    def check(self) -> None:
        draws, council = torch.Generator().manual_seed(0), self._council
        terms = [torch.randn(council.size, count, generator=draws) for count in _CHECKED_FLOATS]
        own = [each[council.seat].to(self._launch.device, copy=True) for each in terms]

        def add_up() -> None:
            totals = [self.on_trial(each) for each in own]
            if self._reduce.failed:
                raise RuntimeError("another rank's part did not come in time")
            if not all(total.cpu().equal(sum(each[1:], each[0])) for total, each in zip(totals, terms, strict=True)):
                raise RuntimeError("a sum came out wrong")

        council.gather(None)
        council.attempt(add_up)

    def close(self) -> None:
        self._launch.synchronize()
        self._council.gather(None)
        self._mailboxes.close()
        self._council.gather(None)
        self._mailboxes.free()


def transports(peer_access: bool) -> dict[str, Callable[[], Mailboxes]]:
    host: dict[str, Callable[[], Mailboxes]] = {"pinned host memory": HostMailboxes}
    return {"peer memory": PeerMailboxes, **host} if peer_access else host


def choose(
    launch: Launcher,
    council: StoreGroup,
    offered: Mapping[str, Callable[[], Mailboxes]],
    usual: Sum,
    stopwatch: GpuTimer,
) -> CustomAllReduce | None:
    """The first transport that works and beats `usual`, up to the size at which it stops doing so."""
    reasons = []
    for name, mailboxes in offered.items():
        try:
            sums = CustomAllReduce(launch, council, mailboxes())
        except Declined as error:
            reasons.append(f"{name}: {error}")
            continue
        sums.most_floats = 0
        for count in _TIMED_FLOATS:
            term = torch.zeros(1, count, device=launch.device)
            theirs, ours = (microseconds(council, stopwatch, each, term) for each in (usual, sums.on_trial))
            log.info("A sum of %d floats takes %.1f us over %s, and %.1f us over NCCL.", count, ours, name, theirs)
            if ours >= theirs:
                break
            sums.most_floats = count
        stopwatch.release()
        try:
            sums.check()  # Again: a sum that has timed out is very fast.
            if sums.most_floats:
                return sums
        except Declined as error:
            reasons.append(f"{name}: {error}")
        sums.close()
    if len(reasons) == len(offered) and council.seat == 0:
        log.warning("Small sums go over NCCL, since the low-latency all-reduce does not work. %s", "; ".join(reasons))
    return None


def microseconds(council: StoreGroup, stopwatch: GpuTimer, add: Sum, term: Tensor) -> float:
    """Of one sum, on the slowest rank. A sum ahead of each timing brings the ranks into step."""

    def work() -> None:
        for _ in range(_SUMS_IN_A_GRAPH):
            add(term)

    council.gather(None)
    add(term)
    return max(council.gather(stopwatch.graphed(work, lambda: add(term)))) / _SUMS_IN_A_GRAPH
