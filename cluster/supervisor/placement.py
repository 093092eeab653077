"""Plans a replica's model and reserves its devices in the Ray cluster."""

from collections.abc import Sequence
from functools import partial

from tandem.cluster.config import Config
from tandem.cluster.planning.models import Models
from tandem.cluster.supervisor.node_loss import relax_settings, without_devices
from tandem.placement.controller.controller import DEADLINE_SECONDS, Controller, Placement
from tandem.placement.controller.nodes import departed_hosts, living_nodes
from tandem.placement.controller.replicas import ReplicaIndex
from tandem.placement.hardware.selection import DeviceSelection
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.plan import Plan
from tandem.workers.actors.ray_actors import usable_cores
from tandem.workers.sources.fingerprint import compare_fingerprints, fingerprint


def settings_for(config: Config, replica: ReplicaIndex) -> Config:
    """Return a replica's settings: its share of the named devices and, on a single machine, of the cores."""
    threads = config.threads
    if not threads and replica.count > 1 and len(living_nodes()) == 1:
        threads = max(usable_cores() // replica.count, 1)
    return config.model_copy(update={"device": config.devices_of(replica.index, replica.count), "threads": threads})


def place(config: Config, models: Models, replica: ReplicaIndex) -> Placement:
    """Make a plan and reserve its devices. This call blocks.

    A named device whose node has left the cluster is skipped, with a warning.
    """
    departed = departed_hosts()
    lost = [str(name) for name in DeviceSelection(config.device, config.device_draft).names if name.host in departed]
    config = without_devices(config, lost)

    used = config

    def plan(budgets: Sequence[DeviceBudget]) -> Plan:
        nonlocal used
        used = relax_settings(config, budgets) if departed else config
        return models.with_config(used).plan(budgets)

    check_files = None
    if len(living_nodes()) > 1:
        check_files = partial(compare_fingerprints, {each.path: fingerprint(each) for each in models.checkpoints})
    seconds = DEADLINE_SECONDS + config.save_seconds  # The previous replica holds its GPUs while it saves.
    controller = Controller(deadline_seconds=seconds, check_files=check_files, replica=replica)
    placement = controller.place(config.device, plan, config.device_draft)
    if lost:
        placement.warnings.append(f"Planned without {', '.join(dict.fromkeys(lost))}, whose node has left the cluster.")
    if dropped := [name for name, value in config if getattr(used, name) != value]:
        placement.warnings.append(f"A node has left the cluster, so this plan does not follow {', '.join(dropped)}.")
    return placement
