"""Plans a replica's model and reserves its devices. After a node has left, it adapts the settings to what remains."""

import threading
from collections.abc import Collection, Sequence
from functools import partial
from itertools import compress
from typing import Any

from tandem.cluster.config import Config
from tandem.cluster.planning.models import Models
from tandem.cluster.supervisor.neighbours import Neighbours
from tandem.placement.controller.controller import DEADLINE_SECONDS, Controller, Placement
from tandem.placement.controller.nodes import departed_hosts, living_nodes
from tandem.placement.controller.replicas import ReplicaIndex
from tandem.placement.controller.reservation import SharedGpus
from tandem.placement.hardware.selection import DeviceSelection
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.options import DevicesUnavailable
from tandem.placement.schema.plan import Plan
from tandem.workers.actors.ray_actors import usable_cores
from tandem.workers.sources.fingerprint import compare_fingerprints, fingerprint


def settings_for(config: Config, replica: ReplicaIndex) -> Config:
    """Return a replica's settings: its share of the named devices and, on a single machine, of the cores."""
    threads = config.threads
    if not threads and replica.count > 1 and len(living_nodes()) == 1:
        threads = max(usable_cores() // replica.count, 1)
    return config.model_copy(update={"device": config.devices_of(replica.index, replica.count), "threads": threads})


class Placer:
    """Places the models of one replica, each under its name. Its calls block, and take turns."""

    def __init__(self, replica: ReplicaIndex, neighbours: Neighbours) -> None:
        self.replica = replica
        self._neighbours, self._shared, self._lock = neighbours, SharedGpus(), threading.RLock()
        self._placements: dict[str, Placement] = {}

    def place(self, config: Config, models: Models) -> Placement:
        """Make a plan beside the other models and reserve its devices, in place of any that the model had."""
        with self._lock:
            self.release(config)
            placement = _place(config, models, self.replica, self._neighbours, self._shared)
            self._placements[config.model_name] = placement
            self._neighbours.plans[config.model_name] = placement.plan
            return placement

    def release(self, config: Config) -> None:
        with self._lock:
            if placement := self._placements.pop(config.model_name, None):
                del self._neighbours.plans[config.model_name]
                placement.release()


def _place(
    config: Config, models: Models, replica: ReplicaIndex, neighbours: Neighbours, shared: SharedGpus
) -> Placement:
    """A named device whose node has left the cluster is skipped, with a warning."""
    departed = departed_hosts()
    lost = [str(name) for name in DeviceSelection(config.device, config.device_draft).names if name.host in departed]
    config = without_devices(config, lost)

    used = config

    def plan(budgets: Sequence[DeviceBudget]) -> Plan:
        nonlocal used
        used = relax_settings(config, budgets) if departed else config
        return neighbours.plan(used, budgets, models)

    check_files = None
    if len(living_nodes()) > 1:
        check_files = partial(compare_fingerprints, {each.path: fingerprint(each) for each in models.checkpoints})
    seconds = DEADLINE_SECONDS + config.save_seconds  # The previous replica holds its GPUs while it saves.
    controller = Controller(deadline_seconds=seconds, check_files=check_files, replica=replica, shared=shared)
    placement = controller.place(config.device, plan, config.device_draft)
    if lost:
        placement.warnings.append(f"Planned without {', '.join(dict.fromkeys(lost))}, whose node has left the cluster.")
    if dropped := [name for name, value in config if getattr(used, name) != value]:
        placement.warnings.append(f"A node has left the cluster, so this plan does not follow {', '.join(dropped)}.")
    return placement


def without_devices(config: Config, lost: Collection[str]) -> Config:
    """Remove the lost devices, and their entries in --tensor-split and --device-memory."""
    changes: dict[str, Any] = {"device_draft": None} if config.device_draft in lost else {}
    kept = [name not in lost for name in config.device or ()]
    if kept and not any(kept):
        raise DevicesUnavailable(f"The nodes of {', '.join(lost)} have left the cluster.")
    if kept and config.device_draft and config.device_draft not in (config.device or ()):
        kept.append(config.device_draft not in lost)
    for name in ("device", "tensor_split", "device_memory"):
        if config.device and len(values := getattr(config, name) or ()) >= len(config.device):
            changes[name] = tuple(compress(values, kept))
    return config.model_copy(update=changes) if lost else config


def relax_settings(config: Config, budgets: Sequence[DeviceBudget]) -> Config:
    """Drop the settings that need more devices than remain."""
    count = sum(not budget.draft_only for budget in budgets)
    changes: dict[str, Any] = {}
    if len(config.tensor_split or ()) > count:
        changes["tensor_split"] = None
    if config.device_memory and len(config.device_memory) > len(budgets):
        changes["device_memory"] = (min(config.device_memory),)
    if (config.pipeline_parallel_size or 0) * (config.tier_width or 1) > count:
        changes |= {"pipeline_parallel_size": None, "tensor_parallel_size": config.tier_width or 1}
    return config.model_copy(update=changes)
