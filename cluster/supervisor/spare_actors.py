"""Actors that have done their imports and wait for a plan, so that a model loads without waiting for torch.

A spare opens no device. It runs outside the placement groups, which did not exist when it started: a group keeps its
GPU reserved in Ray all the same, and the actor selects that GPU by its UUID.
"""

import asyncio
import os
import secrets
from typing import Any, Literal

import ray
from ray.exceptions import RayError

from tandem.placement.controller.nodes import on_node
from tandem.workers.actors.ray_actors import CONCURRENT_CALLS, DraftActor, ShardActor

Role = Literal["shard", "draft"]

_IMPORT_SECONDS = 120
# Each call of `ray.remote` makes a new class, which Ray's head and this process would keep for good.
_CLASSES: dict[Role, Any] = {"shard": ray.remote(ShardActor), "draft": ray.remote(DraftActor)}


def create_actor(role: Role, name: str, options: dict[str, Any], is_local: bool) -> Any:
    """Start an actor that has no plan yet."""
    options = options | {
        "name": name,
        "namespace": f"tandem-{secrets.token_hex(4)}",  # A new namespace lets restarts and servers reuse the names.
        "max_concurrency": CONCURRENT_CALLS,
        "enable_task_events": False,  # Otherwise Ray's head records each of the watchdog's probes.
    }
    # Ray's prestarted workers have done their imports, but they take no actor that has a runtime_env.
    if is_local and options["runtime_env"]["env_vars"].items() <= os.environ.items():
        del options["runtime_env"]
    return _CLASSES[role].options(**options).remote()


class SpareActors:
    """The spares of the replica's own node. It keeps as many as the largest plan so far has needed."""

    def __init__(self) -> None:
        self._node = ray.get_runtime_context().get_node_id()
        self._wanted: dict[Role, int] = {"shard": 0, "draft": 0}
        self._waiting: dict[Role, list[Any]] = {"shard": [], "draft": []}

    def take(self, role: Role) -> Any | None:
        return self._waiting[role].pop(0) if self._waiting[role] else None

    def refill(self, shards: int, drafts: int) -> None:
        self._wanted = {"shard": max(self._wanted["shard"], shards), "draft": max(self._wanted["draft"], drafts)}
        for role, waiting in self._waiting.items():
            while len(waiting) < self._wanted[role]:
                waiting.append(create_actor(role, role, on_node(self._node), is_local=True))
                waiting[-1].import_kernels.remote()

    async def drop_dead(self) -> None:
        """Forget the spares that have died or frozen. One that is still importing is ahead of any new actor."""

        async def check(role: Role, actor: Any) -> None:
            try:
                await asyncio.wait_for(actor.liveness.remote(), _IMPORT_SECONDS)
            except (RayError, TimeoutError):
                if actor in self._waiting[role]:
                    self._waiting[role].remove(actor)
                    await asyncio.to_thread(ray.kill, actor)

        await asyncio.gather(*(check(role, actor) for role, waiting in self._waiting.items() for actor in waiting))
