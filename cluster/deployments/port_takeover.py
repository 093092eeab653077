"""Frees the HTTP port for a new replica. Serve starts one while the old one still drains, or is frozen."""

import asyncio
import time
from contextlib import suppress

import msgspec
import psutil
import ray
from ray import serve

from tandem.cluster.config import AppConfig
from tandem.cluster.process.kv_store import RayRecords, Records
from tandem.cluster.process.process_tree import is_alive, kill_all

CLOSING_SECONDS = 10  # Serve gives a replica this long to stop, beyond its drain timeout.

_POLL_SECONDS = 0.1


async def free_port_for_replica(config: AppConfig) -> None:
    """With Serve's own `num_replicas`, the last owner may be a healthy replica, so it is left alone."""
    context = serve.get_replica_context()
    if config.listen and context.world_size == 1:
        records = RayRecords(f"ports/{context.app_name}/{ray.get_runtime_context().get_node_id()}")
        await asyncio.to_thread(take_over, records, config.listen, config.drain_timeout + CLOSING_SECONDS)


def take_over(records: Records, address: tuple[str, int], stop_seconds: float) -> None:
    """Blocks until the address's last owner has ended, and records this process as the next.

    `records` belongs to one application on one node. An owner is killed if it is frozen, or outlasts the
    `stop_seconds` that it gave.
    """
    key, this = repr(address), psutil.Process()
    if last := records.get(key):
        pid, created, patience = msgspec.json.decode(last, type=tuple[int, float, float])
        with suppress(psutil.Error):
            owner, deadline = psutil.Process(pid), time.monotonic() + patience
            if owner != this and abs(owner.create_time() - created) < 2:  # A later process may have the same pid.
                while is_alive(owner) and owner.status() != psutil.STATUS_STOPPED and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
                kill_all({owner})
    records[key] = msgspec.json.encode((this.pid, this.create_time(), stop_seconds))
