"""A deployment's HTTP ports: taking one over, and warning about those that other machines can reach without a key.

Serve may start a new replica while the old one, which holds the port, is still draining or is frozen.
"""

import asyncio
import time
from contextlib import suppress

import msgspec
import psutil
import ray
from ray import serve

from tandem.cluster.config import AppConfig
from tandem.cluster.process.listener import is_loopback, url_of
from tandem.cluster.process.process_tree import is_alive, kill_all
from tandem.cluster.ray_compat import GcsStore, proxy_address

CLOSING_SECONDS = 10  # Serve gives a replica this long to stop, beyond its time to drain and to save.

_POLL_SECONDS = 0.1


async def free_port_for_replica(config: AppConfig) -> None:
    """Take over the `listen` port.

    If Serve's `num_replicas` is above 1, the previous owner may be a healthy replica, so it is left alone.
    """
    context = serve.get_replica_context()
    if config.listen and context.world_size == 1:
        store = GcsStore(f"ports/{context.app_name}/{ray.get_runtime_context().get_node_id()}")
        stop_seconds = config.drain_timeout + config.save_seconds + CLOSING_SECONDS
        await asyncio.to_thread(take_over, store, config.listen, stop_seconds)


def take_over(store: GcsStore, address: tuple[str, int], stop_seconds: float) -> None:
    """Block until the address's previous owner has exited, and record this process as the new owner.

    `store` belongs to one application on one node. The previous owner is killed if it is frozen, or if it outlasts the
    `stop_seconds` that it recorded.
    """
    key, this = repr(address), psutil.Process()
    if last := store.get(key):
        pid, created, owner_stop_seconds = msgspec.json.decode(last, type=tuple[int, float, float])
        with suppress(psutil.Error):
            owner, deadline = psutil.Process(pid), time.monotonic() + owner_stop_seconds
            if owner != this and abs(owner.create_time() - created) < 2:  # A later process may have the same pid.
                while is_alive(owner) and owner.status() != psutil.STATUS_STOPPED and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
                kill_all({owner})
    store[key] = msgspec.json.encode((this.pid, this.create_time(), stop_seconds))


def exposure_warnings(config: AppConfig, behind_proxy: bool) -> list[str]:
    """Return a warning for each open address. `behind_proxy` adds Serve's proxy. This call blocks."""
    if config.api_key_file:
        return []
    remedy = "api_key_file" if behind_proxy else "--api-key"
    return [
        f"{url_of(*address)} is open beyond this machine with no API key: whoever reaches it can use the model. "
        f"Give {remedy}, or listen on 127.0.0.1."
        for address in (config.listen, proxy_address() if behind_proxy else None)
        if address and not is_loopback(address[0])
    ]


def proxy_host(behind_proxy: bool) -> str:
    """Return the host on which Serve's proxy listens, or loopback if there is no proxy. This call blocks."""
    address = proxy_address() if behind_proxy else None
    return address[0] if address else "127.0.0.1"
