"""Finds a replica its devices in the Ray cluster."""

from collections.abc import Sequence
from functools import partial

from tandem.cluster.config import Config
from tandem.cluster.planning.models import Models
from tandem.cluster.supervisor.node_loss import loosened, without_devices
from tandem.placement.controller.controller import Controller, Placement
from tandem.placement.controller.nodes import departed_hosts, living_nodes
from tandem.placement.controller.replicas import ReplicaIndex
from tandem.placement.hardware.selection import DeviceSelection
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.plan import Plan
from tandem.workers.actors.ray_actors import usable_cores
from tandem.workers.sources.fingerprint import compare_fingerprints, fingerprint


def settings_for(config: Config, seat: ReplicaIndex) -> Config:
    """Its own part of the named devices and, where all replicas share one machine, of the cores."""
    threads = config.threads
    if not threads and seat.count > 1 and len(living_nodes()) == 1:
        threads = max(usable_cores() // seat.count, 1)
    return config.model_copy(update={"device": config.devices_of(seat.index, seat.count), "threads": threads})


def place(config: Config, models: Models, seat: ReplicaIndex) -> Placement:
    """Blocks. A named device whose node has left the cluster is passed over, with a warning."""
    departed = departed_hosts()
    lost = [str(name) for name in DeviceSelection(config.device, config.device_draft).names if name.host in departed]
    config = without_devices(config, lost)

    used = config

    def plan(budgets: Sequence[DeviceBudget]) -> Plan:
        nonlocal used
        used = loosened(config, budgets) if departed else config
        return models.under(used).plan(budgets)

    check_files = None
    if len(living_nodes()) > 1:
        check_files = partial(compare_fingerprints, {each.path: fingerprint(each) for each in models.checkpoints})
    placement = Controller(check_files=check_files, seat=seat).place(config.device, plan, config.device_draft)
    if lost:
        placement.warnings.append(f"Planned without {', '.join(dict.fromkeys(lost))}, whose node has left the cluster.")
    if dropped := [name for name, value in config if getattr(used, name) != value]:
        placement.warnings.append(f"A node has left the cluster, so this plan does not follow {', '.join(dropped)}.")
    return placement
