"""Finds a replica its devices in the Ray cluster."""

from collections.abc import Sequence
from functools import partial

from tandem.cluster.config import Config
from tandem.cluster.models import Models
from tandem.cluster.survivors import loosened, without_devices
from tandem.placement.controller import Controller, Placement
from tandem.placement.devices import Offer
from tandem.placement.nodes import departed_hosts, living_nodes
from tandem.placement.plan import Plan
from tandem.placement.request import Request
from tandem.placement.turns import Seat
from tandem.workers.actors import usable_cores
from tandem.workers.checkpoint.copies import fault_in_copies, fingerprint


def settings_for(config: Config, seat: Seat) -> Config:
    """Its own part of the named devices and, where all replicas share one machine, of the cores."""
    threads = config.threads
    if not threads and seat.count > 1 and len(living_nodes()) == 1:
        threads = max(usable_cores() // seat.count, 1)
    return config.model_copy(update={"device": config.devices_of(seat.index, seat.count), "threads": threads})


def place(config: Config, models: Models, seat: Seat) -> Placement:
    """Blocks. A named device whose node has left the cluster is passed over, with a warning."""
    departed = departed_hosts()
    lost = [str(name) for name in Request(config.device, config.device_draft).names if name.host in departed]
    config = without_devices(config, lost)

    used = config

    def plan(offers: Sequence[Offer]) -> Plan:
        nonlocal used
        used = loosened(config, offers) if departed else config
        return models.under(used).plan(offers)

    check_files = None
    if len(living_nodes()) > 1:
        check_files = partial(fault_in_copies, {each.path: fingerprint(each) for each in models.checkpoints})
    placement = Controller(check_files=check_files, seat=seat).place(config.device, plan, config.device_draft)
    if lost:
        placement.warnings.append(f"Planned without {', '.join(dict.fromkeys(lost))}, whose node has left the cluster.")
    if dropped := [name for name, value in config if getattr(used, name) != value]:
        placement.warnings.append(f"A node has left the cluster, so this plan does not follow {', '.join(dropped)}.")
    return placement
