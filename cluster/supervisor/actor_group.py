"""One start of a plan's actors: from nothing to running, and back."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Literal

import ray

from tandem.cluster.config import Config
from tandem.cluster.process.event_log import Journal
from tandem.cluster.supervisor.actor_monitor import ActorFailed, Member
from tandem.cluster.supervisor.watchdog import Watchdog
from tandem.placement.schema.plan import Plan
from tandem.workers.actors.ray_actors import CONCURRENT_CALLS, DraftActor, ShardActor
from tandem.workers.distributed.channel import Rendezvous

_BLAME_SECONDS = 0.3
_NODE_SECONDS = 2
_DRAFT_SECONDS = 10  # that a restart waits for the drafter, once the shards are ready


class ActorGroup:
    """`place` gives the Ray options that put a process of the plan on its device.

    `check_files` raises if an actor's node no longer has the model files that the server started with.
    """

    rendezvous: Rendezvous
    _draft_loading: asyncio.Task[None]

    def __init__(
        self,
        plan: Plan,
        place: Callable[[int | None], dict[str, Any]],
        config: Config,
        journal: Journal,
        check_files: Callable[[Member], Awaitable[None]],
    ) -> None:
        self._check_files = check_files
        self._plan, self._place, self._threads, self._journal = plan, place, config.threads, journal
        self._patience = config.hang_timeout
        self._watching: set[asyncio.Task[None]] = set()
        here = ray.get_runtime_context().get_node_id()
        self._is_local = all(device.node in (here, None) for device in plan.devices)
        self.shards = [self._start(rank) for rank in range(len(plan.shards))]
        self._watch(Watchdog(self.shards, self.shards[plan.leader], self._patience).watch())
        self.draft = self._start_draft() if plan.draft and not plan.draft.inline else None
        if not self._is_local:
            self._watch(self._watch_nodes())

    @property
    def members(self) -> list[Member]:
        return [*self.shards, self.draft] if self.draft else self.shards

    async def load(self, peer_access: bool, needs_draft: bool) -> None:
        """Raises the first failure at once: the other ranks would wait for the failed one for ever.

        Unless it is needed, a slow drafter is left to load, and its failure is kept for `run_draft`.
        """
        shards = asyncio.create_task(self._load_shards(peer_access))

        async def load_draft() -> None:
            try:
                await self._load_draft(shards)
            except ActorFailed as failure:
                if needs_draft or not self.draft:
                    raise
                self.draft.condemn(failure)

        self._draft_loading = asyncio.create_task(load_draft())
        if needs_draft:
            await asyncio.gather(shards, self._draft_loading)
        else:
            await shards
            await asyncio.wait([self._draft_loading], timeout=_DRAFT_SECONDS)

    async def run_draft(self) -> ActorFailed:
        assert self.draft
        await self._draft_loading
        return await self.draft.run()

    async def run_shards(self) -> ActorFailed:
        """Wait until one of them ends. The others then raise too, and may be heard first."""
        runs = [asyncio.create_task(shard.run()) for shard in self.shards]
        done, pending = await asyncio.wait(runs, return_when=asyncio.FIRST_COMPLETED)
        if pending and all(run.result().raised for run in done):
            done |= (await asyncio.wait(pending, timeout=_BLAME_SECONDS))[0]
        return min((run.result() for run in done), key=_distance_from_cause)

    async def replace_draft(self) -> None:
        self.draft = self._start_draft()
        await self._load_draft()

    async def kill(self) -> None:
        for task in self._watching:
            task.cancel()
        await asyncio.gather(*(member.kill() for member in self.members))

    def _watch(self, watching: Coroutine[Any, Any, None]) -> None:
        self._watching.add(task := asyncio.create_task(watching))
        task.add_done_callback(self._watching.discard)

    async def _watch_nodes(self) -> None:
        """Ray would keep an actor waiting for ever for the GPU of a node that has gone."""
        while not await asyncio.to_thread(dead_nodes, self._plan):
            await asyncio.sleep(_NODE_SECONDS)
        for member in self.members:
            member.condemn(ActorFailed(member.name, "a node of its plan has left the cluster"))

    def _start_draft(self) -> Member:
        draft = self._start(None)
        self._watch(Watchdog([draft], draft, self._patience).watch())
        return draft

    async def _load_draft(self, shards: asyncio.Task[None] | None = None) -> None:
        """`shards` is their loading, unless that is over."""
        if self.draft:
            lender = self._plan.lender
            if shards and lender is not None:
                await shards
            await self._load(self.draft, {} if lender is None else await self.shards[lender].call("lend"))
            if shards:
                await shards
            await self.draft.call("connect", self.rendezvous)

    async def _load_shards(self, peer_access: bool) -> None:
        self.rendezvous = await self.shards[self._plan.leader].call("listen", self._is_local)
        await asyncio.gather(*(self._load(shard, self.rendezvous, peer_access) for shard in self.shards))

    async def _load(self, member: Member, *arguments: object) -> None:
        await self._check_files(member)
        await member.load(*arguments)
        await self._check_files(member)  # A file may have been replaced during the load.

    def _start(self, rank: int | None) -> Member:
        """A rank's actor, or without one the drafter's."""
        plan = self._plan
        role: Literal["shard", "draft"]
        actor: type
        if rank is None:
            assert plan.draft
            role, label, parts, actor, arguments = "draft", "draft", plan.draft.parts, DraftActor, [self._threads]
        else:
            role, label, parts, actor = "shard", f"shard {rank}", (plan.shards[rank],), ShardActor
            arguments = [rank, self._threads]
        device = ",".join(plan.devices[part.device].name for part in parts)
        name = f"{label} on {device}"
        options = self._place(rank) | {
            "name": name,
            "namespace": f"tandem-{secrets.token_hex(4)}",  # so that names repeat freely across starts and servers
            "max_concurrency": CONCURRENT_CALLS,
            "enable_task_events": False,  # or Ray's head keeps a record of each of the watchdog's probes
        }
        handle = ray.remote(actor).options(**options).remote(plan, *arguments)
        return Member(role, name, device, sum(part.total_bytes for part in parts), handle, self._journal)


def dead_nodes(plan: Plan) -> set[str]:
    """Of the plan's, as far as Ray knows yet. It blocks."""
    alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    return {device.node for device in plan.devices if device.node} - alive


def _distance_from_cause(failure: ActorFailed) -> int:
    return 0 if failure.raised is None else 2 if isinstance(failure.raised, EOFError | ConnectionError) else 1
