"""Places a model, starts its actors, and starts them again when they die or hang."""

import asyncio
import os
import shutil
import time
from pathlib import Path
from typing import Any

import ray
from ray import serve

from tandem.cluster.api.generation.served_model import ServedModel
from tandem.cluster.api.generation.service import Service
from tandem.cluster.client.engine_client import EngineClient
from tandem.cluster.config import Config
from tandem.cluster.planning.chat_template import choose_template
from tandem.cluster.planning.generation_config import request_defaults
from tandem.cluster.planning.models import Models
from tandem.cluster.planning.plan_table import render
from tandem.cluster.process.event_log import Journal
from tandem.cluster.process.launcher_lock import has_lifeline, lifeline_cut
from tandem.cluster.supervisor.actor_group import ActorGroup, dead_nodes
from tandem.cluster.supervisor.actor_monitor import ActorFailed, Member
from tandem.cluster.supervisor.device_usage import Usage
from tandem.cluster.supervisor.file_versions import FileChanged, FileVersions
from tandem.cluster.supervisor.placement import place
from tandem.placement.controller.controller import Placement
from tandem.placement.controller.replicas import ReplicaIndex
from tandem.placement.schema.plan import Plan
from tandem.workers.actors.ray_actors import usable_cores
from tandem.workers.distributed.channel import Channel
from tandem.workers.sources.stamps import stamps_of

_MOST_FAILED_RESTARTS = 5  # in a row; then the requests fail, and Serve replaces the replica
_POLL_SECONDS = 0.1
_LINK_SECONDS = 1


class Backoff:
    """No wait at first, then waits that double while failures come close together."""

    _FIRST_SECONDS, _LONGEST_SECONDS = 0.5, 60.0

    def __init__(self) -> None:
        self._seconds = 0.0

    async def wait(self, lived_seconds: float = 0, was_useful: bool = False) -> None:
        if was_useful or lived_seconds > self._LONGEST_SECONDS:
            self._seconds = 0.0
        await asyncio.sleep(self._seconds)
        self._seconds = min(max(2 * self._seconds, self._FIRST_SECONDS), self._LONGEST_SECONDS)


class Supervisor:
    """Call `prepare`, then `start`; `stop` at any time, after `drain` if requests are to finish."""

    service: Service
    plan: Plan

    def __init__(self, config: Config, journal: Journal, seat: ReplicaIndex, versions: FileVersions) -> None:
        self._config, self._journal, self._seat, self._versions = config, journal, seat, versions
        self._node = ray.get_runtime_context().get_node_id()
        self._placement: Placement | None = None
        self.client: EngineClient | None = None
        self._group: ActorGroup | None = None
        self._watching: asyncio.Task[None] | None = None
        self._peer_access = True
        self._restarts = {"shard": 0, "draft": 0}
        self._usage = Usage(self._node, usable_cores())
        self._following_launcher = None
        if journal.path and has_lifeline(journal.path):
            self._following_launcher = asyncio.create_task(self._leave_with_launcher(journal.path))

    async def prepare(self) -> None:
        """Everything that can refuse a model, before any actor starts."""
        config = self._config
        self.api_key = config.read_api_key()
        self._models = models = await asyncio.to_thread(Models, config)
        self._paths = [each.path for each in models.checkpoints]
        await asyncio.to_thread(self._versions.check_replica, self._node, models.checkpoints)
        self.plan, text = await asyncio.gather(self._place(), asyncio.to_thread(models.load_text))
        if config.spec_synth_len:
            self._journal.warn(
                f"--spec-synth-len {config.spec_synth_len:g} accepts drafted tokens by chance. "
                "THE OUTPUT IS NOT THE MODEL'S: use this server for benchmarks only."
            )
        model = ServedModel(
            name=config.model_name,
            tokenizer=text.tokenizer,
            template=choose_template(config, text.template, text.tokenizer),
            defaults=request_defaults(config, models.target.checkpoint),
            vocab_size=models.target.vocabulary_size,
        )
        self.service = Service(model, self, config.max_queue)

    async def start(self) -> None:
        self._watching = asyncio.create_task(self._watch(await self._launch()))

    def check(self) -> None:
        """Raises once restarting has been given up."""
        if self._watching and self._watching.done() and not self._watching.cancelled():
            self._watching.result()

    async def drain(self) -> None:
        """Refuse new requests, and give the others time to finish. What is left of them ends with an error."""
        if engine := self.client:
            self.service.draining, deadline = True, time.monotonic() + self._config.drain_timeout
            if engine.unfinished and not engine.closed:
                self._journal.note(f"Waiting up to {self._config.drain_timeout:g} s for the running requests.")
            while engine.unfinished and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
            engine.close()

    async def stop(self) -> None:
        if self._watching:
            self._watching.cancel()
        if self.client:
            self.client.close()
        if self._group:
            await self._group.kill()
        await self._release()

    async def _place(self) -> Plan:
        placement = await asyncio.to_thread(place, self._config, self._models, self._seat)
        self._placement, self._peer_access = placement, self._peer_access and placement.peer_access
        for warning in placement.warnings:
            self._journal.warn(warning)
        heading = f"Replica {self._seat.index}\n" if self._seat.count > 1 else ""
        self._journal.note(heading + render(placement.plan))
        return placement.plan

    async def _release(self) -> None:
        placement, self._placement = self._placement, None
        if placement:
            await asyncio.to_thread(placement.release)

    async def _launch(self) -> ActorGroup:
        group = ActorGroup(self.plan, self._options, self._config, self._journal, self._check_files)
        self._group = group
        try:
            await group.load(self._peer_access, needs_draft=self.client is None)
            link = await group.shards[self.plan.leader].unless_it_fails(
                asyncio.to_thread(Channel.connect, group.rendezvous, "front")
            )
        except ActorFailed as failure:
            # In a restart, the likelier cause is another rank's death.
            if not (failure.blames_transport and self._peer_access and self.client is None):
                raise
            self._journal.warn(f"{failure}. Starting again without peer access between the GPUs.")
            await group.kill()
            self._peer_access = False
            return await self._launch()
        if self.client:
            self.client.attach(link, self.plan.max_model_len)
        else:
            self.client = EngineClient(link)
        return group

    async def _check_files(self, member: Member) -> None:
        """A changed file only keeps the draft actor from starting, since the shards still hold the old weights."""
        try:
            await asyncio.to_thread(self._versions.check, *await member.call("stamps", self._paths))
        except FileChanged as change:
            if self._group and member is self._group.draft:
                raise ActorFailed(member.name, str(change)) from None
            raise

    async def _watch(self, group: ActorGroup) -> None:
        backoff, engine, metrics = Backoff(), self.client, self.service.metrics
        assert engine
        try:
            while True:
                started, tokens = time.monotonic(), metrics.generated_tokens
                failure = await self._run(group, engine)
                engine.detach()
                self._journal.warn(f"{failure}. Restarting every actor; requests wait.")
                await group.kill()
                await backoff.wait(time.monotonic() - started, was_useful=metrics.generated_tokens > tokens)
                group = await self._relaunch(backoff)
                self._restarts["shard"] += 1
                self._journal.note("Serving again.")
        except FileChanged as change:
            engine.close()
            if self._group:
                await self._group.kill()
            await asyncio.sleep(_LINK_SECONDS)  # The clients hear their errors before the command exits.
            self._journal.fail(change)
            raise
        finally:
            engine.close()

    async def _run(self, group: ActorGroup, engine: EngineClient) -> ActorFailed:
        async def keep_link() -> None:
            while engine.alive or engine.closed:
                await asyncio.sleep(_LINK_SECONDS)
            await asyncio.sleep(_LINK_SECONDS)  # If the leader has died, that is the better account.
            leader = group.shards[self.plan.leader]
            leader.condemn(ActorFailed(leader.name, "the link to it broke"))

        helpers = [asyncio.create_task(self._keep_drafter(group)), asyncio.create_task(keep_link())]
        try:
            return await group.run_shards()
        finally:
            for helper in helpers:
                helper.cancel()

    async def _relaunch(self, backoff: Backoff) -> ActorGroup:
        """On the devices that are held. If one has gone, or that fails, on a new plan for what there is now."""
        for attempt in range(_MOST_FAILED_RESTARTS):
            try:
                await asyncio.to_thread(lambda: self._versions.check(self._node, stamps_of(self._paths)))
                gone = await asyncio.to_thread(dead_nodes, self.plan)
                if attempt or gone:
                    await self._release()
                    self.plan = await self._place()
                return await self._launch()
            except FileChanged:
                raise
            except Exception as failure:
                self._journal.warn(f"The restart failed: {failure}")
                if self._group:
                    await self._group.kill()
                await backoff.wait()
        raise RuntimeError(f"the actors failed to restart {_MOST_FAILED_RESTARTS} times in a row")

    async def _leave_with_launcher(self, journal: Path) -> None:
        await lifeline_cut(journal)
        shutil.rmtree(journal.parent, ignore_errors=True)  # The launcher's own folder, which may hold the API key.
        await self.stop()
        await asyncio.to_thread(serve.delete, serve.get_replica_context().app_name, _blocking=False)

    async def _keep_drafter(self, group: ActorGroup) -> None:
        backoff = Backoff()
        while group.draft:
            started = time.monotonic()
            failure: ActorFailed | None = await group.run_draft()
            lived = time.monotonic() - started
            while failure:
                self._journal.warn(f"{failure}. Requests go on without drafts while it restarts.")
                await group.draft.kill()
                await backoff.wait(lived)
                try:
                    await group.replace_draft()
                    failure = None
                except ActorFailed as again:
                    failure, lived = again, 0
            self._restarts["draft"] += 1
            self._journal.note("Drafting again.")

    def _options(self, rank: int | None) -> dict[str, Any]:
        assert self._placement
        options = self._placement.draft_options() if rank is None else self._placement.shard_options(rank)
        # Ray's waiting workers have their imports done, but take no actor that asks for an environment.
        is_local = all(device.node == self._node for device in self.plan.devices)
        if is_local and options["runtime_env"]["env_vars"].items() <= os.environ.items():
            del options["runtime_env"]
        return options

    async def status(self) -> dict[str, Any]:
        members = self._group.members if self._group else []
        actors = await asyncio.gather(*(member.status() for member in members))
        devices = await asyncio.to_thread(self._usage.read, self.plan, actors)
        return {"actors": actors, "devices": devices, "restarts": self._restarts, "peer_access": self._peer_access}
