"""Reserves particular GPUs in Ray, which cannot be asked for one by name.

It asks for all the GPUs of a node, finds out which GPU each grant is, and gives back the others. Each GPU has a
placement group of its own, since a group cannot shrink.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tandem.placement.controller.nodes import TASK_SECONDS, Node, with_all_gpus_visible
from tandem.placement.hardware.selection import DeviceName
from tandem.placement.hardware.survey import GpuInfo
from tandem.placement.schema.options import DevicesUnavailable

SETTLE_SECONDS = 3.0  # Ray takes a moment to grant a GPU that was just given back.
_POLL_SECONDS = 0.05
_NODE_LABEL = "ray.io/node-id"


class Gpu(NamedTuple):
    node: str
    ordinal: int  # It is CUDA's ordinal.


@dataclass
class SharedGpus:
    """What the models of one process share: Ray grants a GPU once, and it is given back when its last model leaves."""

    groups: dict[Gpu, PlacementGroup] = field(default_factory=dict)
    users: Counter[Gpu] = field(default_factory=Counter)
    surveyed: list[GpuInfo] | None = None  # This node's GPUs, of which only the free memory changes.

    def take(self, gpu: Gpu, group: PlacementGroup) -> None:
        self.groups[gpu] = group
        self.users[gpu] += 1

    def give_back(self, gpu: Gpu) -> None:
        self.users[gpu] -= 1
        if not self.users[gpu]:
            remove_placement_group(self.groups.pop(gpu))


class Reservation:
    """It lasts until it is given back, or until the detached actor (a Serve replica) or job that made it ends."""

    def __init__(self, nodes: Sequence[Node], group_name: Callable[[], str], shared: SharedGpus) -> None:
        self.passed_over = 0  # This counts the GPUs that were wanted but that others hold.
        self._hosts = {node.id: node.hosts[0] for node in nodes}
        self._single = {node.id for node in nodes if node.gpus == 1}
        self._shared, self._borrowed = shared, {gpu for gpu in shared.groups if gpu.node in self._hosts}
        self._held = set(self._borrowed)
        self._asked = [
            (node.id, placement_group([{"GPU": 1}], name=group_name(), bundle_label_selector=[{_NODE_LABEL: node.id}]))
            for node in nodes
            for _ in range(node.gpus - len(self.ordinals(node)))
        ]
        shared.users.update(self._borrowed)

    def ordinals(self, node: Node) -> set[int]:
        return {gpu.ordinal for gpu in self._held if gpu.node == node.id}

    @property
    def names(self) -> str:
        return self._names(self._held)

    def wait(self, needed: set[Gpu], take_all: bool, seconds: float) -> None:
        """Wait for the needed GPUs. With `take_all`, also take every other free GPU, and wait for at least one."""
        start = time.monotonic()
        while True:
            self._collect()
            waited = time.monotonic() - start
            enough = bool(self._held) and needed <= self._held
            if not self._asked or (enough and not take_all) or waited >= seconds:
                break
            if enough and waited >= SETTLE_SECONDS and all(_is_blocked(group) for _, group in self._asked):
                break
        if not enough:
            lacking = self._names(needed - self._held) if needed else "any GPU"
            whose = "node's" if len(self._hosts) == 1 else "nodes'"
            raise DevicesUnavailable(
                f"Ray did not grant {lacking} within {seconds:g} s. "
                f"Other actors or placement groups hold {len(self._asked)} of the {whose} "
                f"{len(self._asked) + len(self._held)} GPUs (see `ray status`); free: {self.names}."
            )
        self.passed_over = len(self._asked) * take_all
        self.keep(set(self._held) if take_all else needed)

    def options(self, gpu: Gpu, owns_gpu: bool) -> dict[str, Any]:
        """Another model's actor may have claimed a borrowed GPU in Ray."""
        return _options(self._shared.groups[gpu], owns_gpu and gpu not in self._borrowed)

    def keep(self, gpus: Collection[Gpu]) -> None:
        """Give back every other GPU, which ends the actors on it unless another model holds it too."""
        asked, unwanted = self._asked, self._held - set(gpus)
        self._asked, self._held = [], self._held - unwanted
        for _, group in asked:  # Requests go first, or they would be granted what is given back.
            remove_placement_group(group)
        for gpu in unwanted:
            self._shared.give_back(gpu)

    def _collect(self) -> None:
        time.sleep(_POLL_SECONDS)
        granted = [each for each in self._asked if placement_group_table(each[1])["state"] == "CREATED"]
        # Asking starts a worker, which a node with one GPU can do without.
        asking = {
            at: _granted_ordinal.options(**_options(group, owns_gpu=True)).remote()
            for at, (node, group) in enumerate(granted)
            if node not in self._single
        }
        try:
            ordinals = dict(zip(asking, ray.get(list(asking.values()), timeout=TASK_SECONDS), strict=True))
        except RayError as error:
            raise DevicesUnavailable(f"Ray did not say which GPUs it had granted: {error}") from error
        for at, (node, group) in enumerate(granted):
            if (gpu := Gpu(node, ordinals.get(at, 0))) in self._held:
                raise DevicesUnavailable(
                    f"Ray granted {self._names([gpu])} twice. "
                    "Set CUDA_VISIBLE_DEVICES for Ray itself, not a runtime_env."
                )
            self._held.add(gpu)
            self._shared.take(gpu, group)
            self._asked.remove((node, group))

    def _names(self, gpus: Collection[Gpu]) -> str:
        named = sorted((self._hosts[gpu.node], gpu.ordinal) for gpu in gpus)
        return ", ".join(str(DeviceName("cuda", ordinal, host)) for host, ordinal in named) or "no GPU"


def _options(group: PlacementGroup, owns_gpu: bool) -> dict[str, Any]:
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=0)
    return with_all_gpus_visible() | {"num_gpus": int(owns_gpu), "scheduling_strategy": strategy}


def _is_blocked(group: PlacementGroup) -> bool:
    """Return whether Ray has tried to place the group and failed, as opposed to not having tried yet."""
    return placement_group_table(group)["stats"]["scheduling_state"] in ("NO_RESOURCES", "INFEASIBLE")


@ray.remote(max_calls=0)  # The task touches no GPU, so its worker may be reused.
def _granted_ordinal() -> int:
    """Ray's id is an entry of CUDA_VISIBLE_DEVICES where that is set, and CUDA numbers the entries from 0."""
    granted = str(ray.get_gpu_ids()[0])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return int(granted) if visible is None else visible.split(",").index(granted)
