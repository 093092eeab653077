"""The routes that tensors can take between ranks, fastest first. A start that fails on one is repeated on the next."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tandem.placement.schema.plan import Plan


@dataclass(frozen=True)
class Route:
    """A set of NCCL's settings. NCCL may still choose a slower transport than they allow."""

    name: str
    variables: Mapping[str, str] = field(default_factory=dict)
    remedy: str = ""  # It says what may make this route work after it has failed.
    custom_all_reduce: bool = True  # The low-latency all-reduce may be tried beside NCCL.

    @property
    def peer_access(self) -> bool:
        return "NCCL_P2P_DISABLE" not in self.variables

    def __str__(self) -> str:
        return self.name + ", without the low-latency all-reduce" * (not self.custom_all_reduce)


_NO_PEERS = {"NCCL_P2P_DISABLE": "1"}
_NO_HOST_CUMEM = _NO_PEERS | {"NCCL_CUMEM_HOST_ENABLE": "0"}
_NO_CUMEM = _NO_HOST_CUMEM | {"NCCL_CUMEM_ENABLE": "0"}
CONTAINER_REMEDY = "Give a container `--shm-size=2g --ulimit memlock=-1`."

GLOO = Route("gloo")
NETWORK = Route("the network")
# By default, NCCL shares host buffers through CUDA's cuMem API, which some drivers and WSL2 fail to map. The third
# route puts them in /dev/shm instead, and the fourth avoids that API for the GPUs' own buffers too.
GPU_ROUTES = (
    Route("peer access", remedy="Turn off ACS or the IOMMU in the firmware."),
    Route("shared memory", _NO_PEERS, "Update the driver. The next route uses shared memory too."),
    Route("/dev/shm", _NO_HOST_CUMEM, CONTAINER_REMEDY),
    Route("/dev/shm without cuMem", _NO_CUMEM, CONTAINER_REMEDY),
    Route("sockets", _NO_CUMEM | {"NCCL_SHM_DISABLE": "1"}),
)


def routes_for(plan: Plan, peer_access: bool) -> list[Route]:
    """Return the routes to try, without those that the GPUs or the user's own NCCL variables rule out."""
    devices = [plan.devices[shard.device] for shard in plan.shards]
    if devices[0].kind == "cpu":
        return [GLOO]
    if len(devices) > 1 and max(Counter(device.node for device in devices).values()) == 1:
        return [NETWORK]
    given = dict(os.environ) | ({} if peer_access else _NO_PEERS)
    first = max(index for index, route in enumerate(GPU_ROUTES) if route.variables.items() <= given.items())
    return list(GPU_ROUTES[first:])


def after_failure(routes: Sequence[Route], in_custom_all_reduce: bool) -> list[Route]:
    """Return the routes that remain after the first has failed, either in NCCL or in the low-latency all-reduce.

    Without peer access, that all-reduce is the same on every route, so it is dropped and the route is kept.
    """
    if in_custom_all_reduce and routes[0].custom_all_reduce and not routes[0].peer_access:
        return [replace(route, custom_all_reduce=False) for route in routes]
    return list(routes[1:])
