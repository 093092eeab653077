"""A low-latency all-reduce for small tensors. It replaces NCCL if every rank finds it correct and faster."""

import itertools
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tandem.kernels.ops.all_reduce import cuda as kernel
from tandem.kernels.ops.all_reduce.cuda import MAX_FLOATS, AllReduce, Mailboxes
from tandem.kernels.runtime.launch import Launcher
from tandem.kernels.runtime.timing import GpuTimer

log = logging.getLogger(__name__)

T = TypeVar("T")
Reduce = Callable[[Tensor], Tensor]
Transports = dict[str, Callable[[], Mailboxes]]

_TRIAL_SECONDS = 2.0
_SERVING_SECONDS = 60.0  # While the engine starts, one rank may be compiling as another waits.
_TIMED_FLOATS = (8 << 10, 48 << 10, 128 << 10, MAX_FLOATS)
_CALLS_PER_GRAPH = 8
# Four calls use both buffers with both flag values. The small sizes leave the later thread blocks one call behind.
_CHECKED_FLOATS = (MAX_FLOATS, 4, MAX_FLOATS, 5124, MAX_FLOATS, MAX_FLOATS, MAX_FLOATS)


class StoreGroup:
    """The ranks of a tier, which exchange values through torch's store. All must make the same calls in order."""

    def __init__(self, store: dist.Store, ranks: Sequence[int], rank: int) -> None:
        self.size, self.rank = len(ranks), ranks.index(rank)
        self._store, self._prefix, self._calls = store, f"all-reduce/{ranks[0]}", itertools.count()

    def gather(self, value: Any) -> list[Any]:
        key = f"{self._prefix}/{next(self._calls)}"
        self._store.set(f"{key}/{self.rank}", json.dumps(value))
        return [json.loads(self._store.get(f"{key}/{rank}")) for rank in range(self.size)]

    def attempt(self, action: Callable[[], T]) -> T:
        """Run the action on every rank, and raise `TransportError` on all of them if it failed on any."""
        try:
            result, reason = action(), None
        except Exception as error:
            reason = f"rank {self.rank} of the tier: {error}"
        for each in self.gather(reason):
            if each:
                raise TransportError(each)
        return result


class TransportError(Exception):
    """The custom all-reduce cannot use a transport."""


class CustomAllReduce:
    """Sums in rank order, exactly as `Collectives` does for a decode step, so the two can be mixed."""

    def __init__(self, launch: Launcher, group: StoreGroup, mailboxes: Mailboxes, sent_type: torch.dtype) -> None:
        """Set up and test the transport, and raise `TransportError` unless it works on every rank."""
        self.max_floats = MAX_FLOATS
        self.transport = ""  # `select_transport` names it.
        self._launch, self._group, self._mailboxes, self._sent_type = launch, group, mailboxes, sent_type
        launch.synchronize()  # The driver's calls need the GPU's context on this thread.
        try:
            own = group.attempt(lambda: mailboxes.create(kernel.mailbox_bytes(group.size)))
            names = [bytes.fromhex(name) for name in group.gather(own.hex())]
            self._reduce = group.attempt(
                lambda: AllReduce(launch, group.rank, mailboxes.open(names, group.rank), sent_type)
            )
            mailboxes.unlist()
            self.check()
        except TransportError:
            self.close()
            raise

    def supports(self, tensor: Tensor) -> bool:
        return kernel.takes(tensor) and tensor.numel() <= self.max_floats

    def __call__(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, _SERVING_SECONDS, fatal=True)

    def trial(self, tensor: Tensor) -> Tensor:
        """Reduce with a short timeout that the process survives."""
        return self._reduce(tensor, _TRIAL_SECONDS, fatal=False)

    def check(self) -> None:
        """Compare some sums with the host's, and raise `TransportError` if any rank finds a difference."""
        generator, group = torch.Generator().manual_seed(0), self._group
        tensors = [torch.randn(group.size, count, generator=generator) for count in _CHECKED_FLOATS]
        own = [each[group.rank].to(self._launch.device, copy=True) for each in tensors]
        parts = [each.to(self._sent_type).float() for each in tensors]

        def compare() -> None:
            totals = [self.trial(each) for each in own]
            if self._reduce.failed:
                raise RuntimeError("another rank's part did not come in time")
            if not all(total.cpu().equal(sum(each[1:], each[0])) for total, each in zip(totals, parts, strict=True)):
                raise RuntimeError("an all-reduce came out wrong")

        group.gather(None)
        group.attempt(compare)

    def close(self) -> None:
        self._launch.synchronize()
        self._group.gather(None)
        self._mailboxes.close()
        self._group.gather(None)
        self._mailboxes.free()


def transports(peer_access: bool) -> Transports:
    """Return the transports to try, in order of preference."""
    host: Transports = {"pinned host memory": kernel.HostMailboxes}
    return {"peer memory": kernel.PeerMailboxes, **host} if peer_access else host


def select_transport(
    launch: Launcher, group: StoreGroup, offered: Transports, fallback: Reduce, timer: GpuTimer, sent_type: torch.dtype
) -> CustomAllReduce | None:
    """Return the first transport that works and beats `fallback`, limited to the sizes at which it does."""
    reasons = []
    for name, mailboxes in offered.items():
        try:
            custom = CustomAllReduce(launch, group, mailboxes(), sent_type)
        except TransportError as error:
            reasons.append(f"{name}: {error}")
            continue
        custom.transport, custom.max_floats = name, 0
        for count in _TIMED_FLOATS:
            tensor = torch.zeros(1, count, device=launch.device)
            theirs, ours = (microseconds(group, timer, each, tensor) for each in (fallback, custom.trial))
            log.info("Reducing %d floats takes %.1f us over %s, and %.1f us over NCCL.", count, ours, name, theirs)
            if ours >= theirs:
                break
            custom.max_floats = count
        timer.release()
        try:
            custom.check()  # This second check is needed because a call that has timed out looks very fast.
            if custom.max_floats:
                return custom
        except TransportError as error:
            reasons.append(f"{name}: {error}")
        custom.close()
    if len(reasons) == len(offered) and group.rank == 0:
        log.warning("All-reduces use NCCL, because the low-latency all-reduce does not work. %s", "; ".join(reasons))
    return None


def microseconds(group: StoreGroup, timer: GpuTimer, reduce: Reduce, tensor: Tensor) -> float:
    """Return the time of one all-reduce on the slowest rank. An untimed one before it synchronises the ranks."""

    def work() -> None:
        for _ in range(_CALLS_PER_GRAPH):
            reduce(tensor)

    group.gather(None)
    reduce(tensor)
    return max(group.gather(timer.graphed(work, lambda: reduce(tensor)))) / _CALLS_PER_GRAPH
