"""Reserves devices for a model, starts its actors, and restarts them when they die or hang."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import ray

from tandem.cluster.client.engine_client import EngineClient
from tandem.cluster.config import Config
from tandem.cluster.planning.models import Models
from tandem.cluster.planning.plan_table import format_plan
from tandem.cluster.process.event_log import EventLog
from tandem.cluster.supervisor.actor_group import ActorGroup, RouteFailed, dead_nodes
from tandem.cluster.supervisor.actor_monitor import ActorFailed, ActorMonitor
from tandem.cluster.supervisor.device_usage import DeviceUsage
from tandem.cluster.supervisor.file_versions import FileChanged, FileVersions
from tandem.cluster.supervisor.placement import Placer, settings_for
from tandem.cluster.supervisor.spare_actors import Role, SpareActors, create_actor
from tandem.placement.controller.controller import Placement
from tandem.placement.schema.plan import Plan
from tandem.workers.actors.ray_actors import usable_cores
from tandem.workers.distributed.channel import Channel
from tandem.workers.distributed.routes import Route, after_failure, routes_for
from tandem.workers.engine.disk_sync import LATE_SECONDS, request_save
from tandem.workers.sources.stamps import stamps_of
from tandem.workers.weights.lending import LendingError

_MAX_FAILED_RESTARTS = 5  # After this many failures in a row, the requests fail and Serve replaces the replica.
_POLL_SECONDS = 0.1
_CONNECTION_SECONDS = 1
_CORES_TO_OVERLAP = 8  # With fewer, the next spares' imports would slow a load, so they follow it.


class Backoff:
    """Exponential backoff. The first retry is immediate, and the wait doubles while failures come close together."""

    _FIRST_SECONDS, _MAX_SECONDS = 0.5, 60.0

    def __init__(self) -> None:
        self._seconds = 0.0

    async def wait(self, lived_seconds: float = 0, was_useful: bool = False) -> None:
        """Sleep before a restart. A run that lasted long or generated tokens resets the wait to zero."""
        if was_useful or lived_seconds > self._MAX_SECONDS:
            self._seconds = 0.0
        await asyncio.sleep(self._seconds)
        self._seconds = min(max(2 * self._seconds, self._FIRST_SECONDS), self._MAX_SECONDS)


class Supervisor:
    """Owns one model's device reservation, its actors and the client of its engine.

    Call `place`, then `start`. `stop` may be called at any time; call `drain` first to let requests finish. After
    `stop` the same calls load the model again, on the route that worked.
    """

    plan: Plan  # `place` sets it, and a restart may replace it.

    def __init__(
        self,
        config: Config,
        models: Models,
        events: EventLog,
        placer: Placer,
        versions: FileVersions,
        spares: SpareActors | None = None,
    ) -> None:
        self.client: EngineClient | None = None  # It is None until a start, and outlives restarts.
        self._config, self._models = settings_for(config, placer.replica), models
        self._events, self._placer, self._versions, self._spares = events, placer, versions, spares
        self._shown: object = None  # The log has shown a plan with this layout and context.
        self._paths = [each.path for each in models.checkpoints]
        self._node = ray.get_runtime_context().get_node_id()
        self._placement: Placement | None = None
        self._group: ActorGroup | None = None
        self._watching: asyncio.Task[None] | None = None
        self._serving: ActorGroup | None = None  # It is None while the actors load or restart.
        self._saving: asyncio.Task[None] | None = None
        self._routes: list[Route] = []  # The actors use the first. The others have not been tried.
        self._restarts = {"shard": 0, "draft": 0}
        self._usage = DeviceUsage(self._node, usable_cores())

    async def place(self) -> None:
        """Make a plan for the devices that are free, and reserve them."""
        self._placement = None
        placement = await asyncio.to_thread(self._placer.place, self._config, self._models)
        self.plan, self._placement = placement.plan, placement
        routes = routes_for(self.plan, placement.peer_access)
        # A route that has failed is not tried again under a new plan.
        self._routes = [old for old in self._routes if any(old.name == new.name for new in routes)] or routes
        for warning in placement.warnings:
            self._events.warn(warning)
        if self._shown != (layout := (self.plan.tiers, self.plan.ctx_size)):
            self._shown, replica = layout, self._placer.replica
            self._events.note(f"Replica {replica.index}\n" * (replica.count > 1) + format_plan(self.plan))

    async def start(self) -> None:
        """Start the actors, wait until they have loaded, and keep watching them in the background."""
        self.client = self._saving = None
        if self._spares:
            await self._spares.drop_dead()
        try:
            self._watching = asyncio.create_task(self._watch(await self._first_launch()))
        finally:
            self._refill_spares()

    def check_health(self) -> None:
        """Raise the error with which the supervisor gave up restarting, if it has."""
        if self._watching and self._watching.done() and not self._watching.cancelled():
            self._watching.result()

    async def status(self) -> dict[str, Any]:
        """Return the supervisor's part of /status."""
        actors = await asyncio.gather(*(actor.status() for actor in (self._group.actors if self._group else ())))
        devices = await asyncio.to_thread(self._usage.read, self.plan, actors) if self._placement else {}
        route = self._routes[0] if self._routes and len(self.plan.shards) > 1 else None
        return {
            "actors": actors,
            "devices": devices,
            "restarts": self._restarts,
            "peer_access": not route or route.peer_access,
            "route": route.name if route else None,
            "low_latency_all_reduce": self._group.custom_all_reduce if self._group else None,
        }

    async def drain(self) -> None:
        """Wait up to the drain timeout for unfinished requests. Those that remain end with an error."""
        if client := self.client:
            deadline = time.monotonic() + self._config.drain_timeout
            if client.unfinished and not client.closed:
                self._events.note(f"Waiting up to {self._config.drain_timeout:g} s for the running requests.")
            while client.unfinished and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
            client.close()

    async def stop(self) -> None:
        """Save the prefix cache if it has a folder, kill the actors and release their devices."""
        if self._config.cache_disk and self._serving and not self._saving:
            self._saving = asyncio.create_task(self._save_cache(self._serving))
        if self._watching:
            self._watching.cancel()
            self._watching = None
        if self.client:
            self.client.close()
        if self._saving:
            await self._saving
        await self._kill_group()
        self._group = None
        await self._release()

    async def _save_cache(self, group: ActorGroup) -> None:
        with suppress(TimeoutError):
            saving = asyncio.to_thread(request_save, group.rendezvous, self._config.save_seconds - LATE_SECONDS)
            await asyncio.wait_for(saving, self._config.save_seconds)

    async def _release(self) -> None:
        self._placement = None
        await asyncio.to_thread(self._placer.release, self._config)

    async def _first_launch(self) -> ActorGroup:
        """Launch, and fall back on something slower after each failure that has a fallback.

        A restart never falls back, because its failure more probably means that another rank has died.
        """
        while True:
            try:
                return await self._launch()
            except RouteFailed as failure:
                if not (remaining := after_failure(self._routes, failure.in_custom_all_reduce)):
                    raise ActorFailed(failure.actor, f"{failure.cause}. `tandem doctor` may say why") from failure
                self._events.warn(f"{failure}. Starting again over {remaining[0]}.")
                self._routes = remaining
                await self._kill_group()
            except ActorFailed as failure:
                if not isinstance(failure.raised, LendingError):
                    raise
                if self._config.shared_head != "auto":
                    advice = "--shared-head copy and --draft-inline share none"
                    raise ActorFailed(failure.actor, f"{failure.cause}. {advice}") from failure
                self._events.warn(f"{failure}. Planning again with --shared-head copy; --draft-inline needs no copy.")
                self._config = self._config.model_copy(update={"shared_head": "copy"})
                await self._kill_group()
                await self.place()

    async def _kill_group(self) -> None:
        if self._group:
            await self._group.kill()

    async def _launch(self) -> ActorGroup:
        """Start and load a new group of actors, and connect the client to its leader."""
        group = ActorGroup(self.plan, self._new_actor, self._config, self._events, self._check_files)
        self._group = group
        if usable_cores() >= _CORES_TO_OVERLAP:
            self._refill_spares()
        await group.load(self._routes[0], needs_draft=self.client is None)
        channel = await group.shards[self.plan.leader].wait_for(
            asyncio.to_thread(Channel.connect, group.rendezvous, "front")
        )
        if self.client:
            self.client.attach(channel, self.plan.max_model_len)
        else:
            self.client = EngineClient(channel)
        return group

    async def _check_files(self, actor: ActorMonitor) -> None:
        """Raise if the actor's model files have changed.

        A change that the draft actor finds fails only that actor, because the shards still hold the old weights.
        """
        try:
            await asyncio.to_thread(self._versions.check, *await actor.call("stamps", self._paths))
        except FileChanged as change:
            if self._group and actor is self._group.draft:
                raise ActorFailed(actor.name, str(change)) from None
            raise

    async def _watch(self, group: ActorGroup) -> None:
        """Restart all actors whenever a shard fails. The client holds the requests meanwhile, and resumes them."""
        backoff, client = Backoff(), self.client
        assert client
        try:
            while True:
                started = time.monotonic()
                failure = await self._run(group, client)
                client.detach()
                self._events.warn(f"{failure}. Restarting every actor; requests wait.")
                await group.kill()
                await backoff.wait(time.monotonic() - started, was_useful=client.has_generated)
                group = await self._relaunch(backoff)
                self._restarts["shard"] += 1
                self._events.note("Serving again.")
                self._refill_spares()
        except FileChanged as change:
            client.close()
            await self._kill_group()
            await asyncio.sleep(_CONNECTION_SECONDS)  # Clients get their errors before the command exits.
            self._events.fail(change)
            raise
        finally:
            client.close()

    async def _run(self, group: ActorGroup, client: EngineClient) -> ActorFailed:
        """Run the group until a shard fails or the connection to the leader breaks, and return the failure."""

        async def watch_connection() -> None:
            while client.alive or client.closed:
                await asyncio.sleep(_CONNECTION_SECONDS)
            await asyncio.sleep(_CONNECTION_SECONDS)  # If the leader has died, its own failure is more informative.
            leader = group.shards[self.plan.leader]
            leader.mark_failed(ActorFailed(leader.name, "the connection to it broke"))

        helpers = [asyncio.create_task(self._supervise_drafter(group)), asyncio.create_task(watch_connection())]
        try:
            self._serving = group
            return await group.run_shards()
        finally:
            self._serving = None
            for helper in helpers:
                helper.cancel()

    async def _relaunch(self, backoff: Backoff) -> ActorGroup:
        """Start the actors again on the reserved devices. If a node is gone or that fails, make a new plan first."""
        for attempt in range(_MAX_FAILED_RESTARTS):
            try:
                await asyncio.to_thread(lambda: self._versions.check(self._node, stamps_of(self._paths)))
                gone = await asyncio.to_thread(dead_nodes, self.plan)
                if attempt or gone:
                    await self.place()
                return await self._launch()
            except FileChanged:
                raise
            except Exception as failure:
                self._events.warn(f"The restart failed: {failure}")
                await self._kill_group()
                await backoff.wait()
        raise RuntimeError(f"the actors failed to restart {_MAX_FAILED_RESTARTS} times in a row")

    async def _supervise_drafter(self, group: ActorGroup) -> None:
        """Restart the draft actor whenever it fails. The shards go on without drafts meanwhile."""
        backoff = Backoff()
        while group.draft:
            started = time.monotonic()
            failure: ActorFailed | None = await group.run_draft()
            lived = time.monotonic() - started
            while failure:
                self._events.warn(f"{failure}. Requests go on without drafts while it restarts.")
                await group.draft.kill()
                await backoff.wait(lived)
                try:
                    await group.replace_draft()
                    failure = None
                except ActorFailed as again:
                    failure, lived = again, 0
            self._restarts["draft"] += 1
            self._events.note("Drafting again.")

    def _new_actor(self, rank: int | None, name: str) -> Any:
        """Return the handle of an actor for a shard, or for the drafter if `rank` is None."""
        assert self._placement
        role: Role = "draft" if rank is None else "shard"
        is_local = all(device.node == self._node for device in self.plan.devices)
        if is_local and self._spares and (spare := self._spares.take(role)):
            return spare
        options = self._placement.draft_options() if rank is None else self._placement.shard_options(rank)
        return create_actor(role, name, options, is_local)

    def _refill_spares(self) -> None:
        if self._spares and all(device.node == self._node for device in self.plan.devices):
            self._spares.refill(len(self.plan.shards), int(bool(self.plan.draft and not self.plan.draft.inline)))
