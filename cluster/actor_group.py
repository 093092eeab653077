"""One start of a plan's actors: from nothing to running, and back."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from tandem.cluster.journal import Journal
from tandem.placement.plan import Plan
from tandem.workers.actors import CONCURRENT_CALLS, DraftActor, News, ShardActor
from tandem.workers.collectives import CollectiveError
from tandem.workers.link import Rendezvous

_NEWS_SECONDS = 0.2
_ANSWER_SECONDS = 1
_DEATH_SECONDS = 30


class ActorFailed(RuntimeError):
    """The message names the actor and the cause."""

    def __init__(self, actor: str, error: RayError) -> None:
        self.cause = error.cause if isinstance(error, RayTaskError) else error
        died = isinstance(error, RayActorError) and not error.actor_init_failed
        super().__init__(f"{actor}: {'its process ended' if died else str(self.cause) or repr(self.cause)}")

    @property
    def blames_transport(self) -> bool:
        return isinstance(self.cause, CollectiveError)


class Member:
    """One actor, and what we know of it."""

    def __init__(
        self, role: Literal["shard", "draft"], name: str, device: str, planned_bytes: int, handle: Any, journal: Journal
    ) -> None:
        self.name = name
        self.state = "loading"
        self._facts: dict[str, Any] = {
            "role": role,
            "name": name,
            "device": device,
            "pid": None,
            "planned_bytes": planned_bytes,
        }
        self._handle = handle
        self._listening = asyncio.create_task(self._pass_on_news(journal))

    async def call(self, method: str, *arguments: object) -> Any:
        try:
            return await getattr(self._handle, method).remote(*arguments)
        except RayError as error:
            raise ActorFailed(self.name, error) from error

    async def run(self) -> ActorFailed:
        """Wait for its end, which is always a failure."""
        self.state = "running"
        try:
            await self.call("run")
        except ActorFailed as failure:
            return failure
        finally:
            self.state = "dead"
        raise AssertionError("an actor's loop ends only by raising")

    async def status(self) -> dict[str, Any]:
        memory, state = {}, self.state
        if state == "running":
            try:
                memory = await asyncio.wait_for(self.call("memory"), _ANSWER_SECONDS)
            except TimeoutError:
                state = "unresponsive"
            except ActorFailed:
                state = "dead"
        return self._facts | {"state": state} | memory

    async def kill(self) -> None:
        """Returns when it has gone, so that its successor finds the memory free."""
        self.state = "dead"
        ray.kill(self._handle)
        await asyncio.wait([self._listening], timeout=_DEATH_SECONDS)

    async def _pass_on_news(self, journal: Journal) -> None:
        with suppress(ActorFailed):
            while True:
                news: News = await self.call("news")
                self._facts["pid"] = news.pid
                for warning in news.warnings:
                    journal.warn(f"{self.name}: {warning}")
                if self.state == "loading":
                    journal.progress(self.name, news.loaded)
                await asyncio.sleep(_NEWS_SECONDS)


class ActorGroup:
    """`place` gives the Ray options that put a process of the plan on its device."""

    rendezvous: Rendezvous

    def __init__(
        self, plan: Plan, place: Callable[[int | None], dict[str, Any]], threads: int | None, journal: Journal
    ) -> None:
        self._plan, self._place, self._threads, self._journal = plan, place, threads, journal
        self.shards = [self._start(rank) for rank in range(len(plan.shards))]
        self.draft = self._start(None) if plan.draft and not plan.draft.inline else None

    @property
    def members(self) -> list[Member]:
        return [*self.shards, self.draft] if self.draft else self.shards

    async def load(self, peer_access: bool) -> None:
        """Raises the first failure at once: the other ranks would wait for the failed one for ever."""
        if self._plan.lender is None:
            await asyncio.gather(self._load_shards(peer_access), self._load_draft())
        else:
            await self._load_shards(peer_access)
            await self._load_draft()
        if self.draft:
            await self.draft.call("connect", self.rendezvous)

    async def run_shards(self) -> ActorFailed:
        """Wait until one of them ends."""
        return await next(asyncio.as_completed([shard.run() for shard in self.shards]))

    async def replace_draft(self) -> None:
        self.draft = self._start(None)
        await self._load_draft()
        await self.draft.call("connect", self.rendezvous)

    async def kill(self) -> None:
        await asyncio.gather(*(member.kill() for member in self.members))

    async def _load_draft(self) -> None:
        if self.draft:
            lender = self._plan.lender
            await self.draft.call("load", {} if lender is None else await self.shards[lender].call("lend"))

    async def _load_shards(self, peer_access: bool) -> None:
        here = ray.get_runtime_context().get_node_id()
        on_loopback = all(device.node in (here, None) for device in self._plan.devices)
        self.rendezvous = await self.shards[self._plan.leader].call("listen", on_loopback)
        await asyncio.gather(*(shard.call("load", self.rendezvous, peer_access) for shard in self.shards))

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
        }
        handle = ray.remote(actor).options(**options).remote(plan, *arguments)
        return Member(role, name, device, sum(part.total_bytes for part in parts), handle, self._journal)
