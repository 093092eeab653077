"""How a rank's tensors reach the others: NCCL between GPUs, gloo between CPU workers."""

import ipaddress
import os
import socket
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from tandem.kernels.runtime.cache import tuning_seconds
from tandem.placement.schema.plan import Plan
from tandem.workers.distributed.channel import Rendezvous, listen_on

if TYPE_CHECKING:
    from tandem.workers.distributed.custom_all_reduce import CustomAllReduce

_CHECK_SECONDS = 60
_SLOWEST_LOAD = timedelta(hours=6)
# NCCL moves small and large messages by different protocols, and either can be the one that peer access breaks.
_CHECK_SIZES = (1024, 1 << 20)
# torch 2.13 renames it, and warns of the old name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class CollectiveError(RuntimeError):
    """The ranks could not add up known numbers."""


def open_store(host: str) -> dist.TCPStore:
    """The leader's store. Left to bind by itself, it would listen on every interface."""
    listener = listen_on(host)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class Collectives:
    """As it is made, a rank that is alone. `join` makes it one of a plan's."""

    def __init__(self) -> None:
        self.is_first_rank = True  # is the first of its tier
        self._rank = 0
        self._tier: Sequence[int] = (0,)
        self._group: dist.ProcessGroup | None = None
        self._source: int | None = None
        self._targets: Sequence[int] = ()
        self._is_odd_tier = False
        self._plan: Plan | None = None
        self._small_sums: CustomAllReduce | None = None

    def join(self, plan: Plan, rank: int, rendezvous: Rendezvous, device: torch.device, peer_access: bool) -> None:
        if len(plan.shards) == 1:
            return
        self._plan, self._rank = plan, rank
        index = next(i for i, tier in enumerate(plan.tiers) if rank in tier.ranks)
        self._tier = plan.tiers[index].ranks
        self.is_first_rank, self._is_odd_tier = rank == self._tier[0], bool(index % 2)
        if index > 0:
            before = plan.tiers[index - 1].ranks
            self._source = before[self._tier.index(rank) % len(before)]
        if index + 1 < len(plan.tiers):
            self._targets = plan.tiers[index + 1].ranks[self._tier.index(rank) :: len(self._tier)]

        _configure_transport(plan, rank, rendezvous.host, peer_access)
        self._store = dist.TCPStore(rendezvous.host, rendezvous.store_port)
        self.barrier("started")
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", store=self._store, rank=rank, world_size=len(plan.shards)
        )
        for tier in plan.tiers:
            if len(plan.tiers) > 1 and len(tier.ranks) > 1:
                group = dist.new_group(list(tier.ranks))  # Every rank takes part in making every group.
                if rank in tier.ranks:
                    self._group = group
        self._check_in_time(device)
        nodes = {plan.devices[plan.shards[each].device].node for each in self._tier}
        if device.type == "cuda" and len(self._tier) > 1 and len(nodes) == 1:
            self._small_sums = self._choose_small_sums(device, peer_access)

    def barrier(self, occasion: str) -> None:
        """Wait on the host for every rank, however long: a collective would time out behind a slow disk."""
        if self._plan:
            self._store.set(f"{occasion}/{self._rank}", "")
            self._store.wait([f"{occasion}/{rank}" for rank in range(len(self._plan.shards))], _SLOWEST_LOAD)

    def shard_sizes(self, weight: str) -> list[int]:
        """How many of a weight's rows each rank of the tier holds."""
        plan = self._plan
        return [len(range(*plan.shards[rank].slices[weight].rows)) for rank in self._tier] if plan else []

    def all_reduce(self, term: Tensor, invariant: bool) -> Tensor:
        if len(self._tier) == 1:
            return term
        # Only where the bits are the same either way, so that no timing can change the output.
        if self._small_sums and self._small_sums.takes(term) and (invariant or len(self._tier) == 2):
            return self._small_sums(term)
        if invariant and len(self._tier) > 2:  # A ring adds in an order that depends on a row's place in the batch.
            total, *rest = self._gather(term)
            for other in rest:
                total += other
            return total
        dist.all_reduce(term, group=self._group)
        return term

    def all_gather(self, held: Tensor, widths: Sequence[int] | None = None) -> Tensor:
        """Without `widths`, every rank holds as many as this one."""
        widths = widths or [held.shape[1]] * len(self._tier)
        if len(self._tier) == 1:
            return held
        parts = self._gather(torch.nn.functional.pad(held, (0, max(widths) - held.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite it with the first rank's."""
        if len(self._tier) > 1:
            dist.broadcast(tensor, self._tier[0], group=self._group)

    def recv(self, into: Tensor) -> None:
        if self._source is not None:
            dist.recv(into, self._source)

    def send(self, tensor: Tensor) -> None:
        for target in self._targets:
            dist.send(tensor, target)

    def _gather(self, held: Tensor) -> Sequence[Tensor]:
        everyones = held.new_empty(len(self._tier) * len(held), held.shape[1])
        _all_gather(everyones, held, group=self._group)
        return everyones.chunk(len(self._tier))

    def _choose_small_sums(self, device: torch.device, peer_access: bool) -> "CustomAllReduce | None":
        from tandem.kernels.runtime.launch import Launcher
        from tandem.kernels.runtime.timing import GpuTimer
        from tandem.workers.distributed.custom_all_reduce import StoreGroup, choose, transports

        council = StoreGroup(self._store, self._tier, self._rank)
        if not all(council.gather(tuning_seconds())):
            return None
        offered = transports(all(council.gather(peer_access and os.environ.get("NCCL_P2P_DISABLE", "0") == "0")))
        try:
            return choose(Launcher(device), council, offered, lambda term: self.all_reduce(term, True), GpuTimer())
        except RuntimeError as error:  # Broken peer access can fault the card, and then only a new start helps.
            raise CollectiveError(f"rank {self._rank}: trying the low-latency all-reduce failed: {error}") from error

    def _check_in_time(self, device: torch.device) -> None:
        """Peer access that is advertised but broken hangs or corrupts; a hung call cannot be interrupted."""
        outcome: Future[bool] = Future()

        def check() -> None:
            try:
                if device.type == "cuda":
                    torch.cuda.set_device(device)
                outcome.set_result(all([self._moves_known_numbers(size, device) for size in _CHECK_SIZES]))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=check, name="collective check", daemon=True).start()
        try:
            right = outcome.result(_CHECK_SECONDS)
        except TimeoutError:
            raise CollectiveError(f"rank {self._rank}: a test sum did not finish in {_CHECK_SECONDS} s") from None
        except RuntimeError as error:
            raise CollectiveError(f"rank {self._rank}: a test sum failed: {error}") from error
        if not right:
            raise CollectiveError(f"rank {self._rank}: a test sum came out wrong")

    def _moves_known_numbers(self, size: int, device: torch.device) -> bool:
        pattern = (torch.arange(size, device=device) % 251).float()[None]
        total = self.all_reduce(pattern * (self._rank + 1), invariant=False)
        received = pattern.clone() if self._source is None else torch.zeros_like(pattern)
        # A pair's first message waits for its communicator. This way all are made in two rounds, not one by one.
        if self._is_odd_tier:
            self.recv(received)
        self.send(pattern)
        if not self._is_odd_tier:
            self.recv(received)
        return total.equal(pattern * sum(rank + 1 for rank in self._tier)) and received.equal(pattern)


def _configure_transport(plan: Plan, rank: int, host: str, peer_access: bool) -> None:
    if ipaddress.ip_address(host).is_loopback:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
        os.environ["NCCL_IB_DISABLE"] = "1"
    elif interface := _interface_to(host):  # gloo would bind whatever the host name resolves to, often 127.0.1.1.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    if not peer_access:
        os.environ["NCCL_P2P_DISABLE"] = "1"
        os.environ["NCCL_NVLS_ENABLE"] = "0"  # Sums inside an NVSwitch would go on, and can be what is broken.
    devices = [plan.devices[shard.device] for shard in plan.shards]
    if len({device.uuid or (device.node, device.name) for device in devices}) < len(devices):
        os.environ["NCCL_HOSTID"] = f"tandem-rank-{rank}"  # NCCL refuses two ranks of one host on one card.


def _interface_to(host: str) -> str | None:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # This only looks the route up.
        own = probe.getsockname()[0]
    return next((name for name, held in psutil.net_if_addrs().items() if own in (a.address for a in held)), None)
