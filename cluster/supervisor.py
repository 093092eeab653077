"""Places a model, starts its actors, and starts them again when they die."""

import asyncio
import os
import time
from pathlib import Path
from typing import Any

import ray

from tandem.cluster.actor_group import ActorFailed, ActorGroup
from tandem.cluster.api.engine_client import EngineClient
from tandem.cluster.api.service import Service
from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.cluster.journal import Journal
from tandem.cluster.models import Models, Text
from tandem.cluster.plan_table import render
from tandem.cluster.text.template import ChatTemplate, TemplateError
from tandem.cluster.usage import Usage
from tandem.placement.controller import Controller, Placement
from tandem.workers.actors import usable_cores
from tandem.workers.checkpoint.documents import read_text
from tandem.workers.link import Link

_MOST_FAILED_RESTARTS = 3  # in a row; then Serve replaces the replica, which surveys and plans afresh


class Backoff:
    """Waits that double while failures come close together."""

    _FIRST_SECONDS, _LONGEST_SECONDS = 0.5, 60.0

    def __init__(self) -> None:
        self._seconds = self._FIRST_SECONDS

    async def wait(self, lived_seconds: float = 0) -> None:
        if lived_seconds > self._LONGEST_SECONDS:
            self._seconds = self._FIRST_SECONDS
        await asyncio.sleep(self._seconds)
        self._seconds = min(2 * self._seconds, self._LONGEST_SECONDS)


class Supervisor:
    """Call `prepare`, then `start`; `stop` at any time."""

    service: Service

    def __init__(self, config: Config, journal: Journal) -> None:
        self._config, self._journal = config, journal
        self._placement: Placement | None = None
        self._group: ActorGroup | None = None
        self._watching: asyncio.Task[None] | None = None
        self._peer_access = True
        self._restarts = {"shard": 0, "draft": 0}
        self._usage = Usage(ray.get_runtime_context().get_node_id(), usable_cores())

    async def prepare(self) -> None:
        """Everything that can refuse a model, before any actor starts."""
        config = self._config
        api_key = config.read_api_key()
        models = await asyncio.to_thread(Models, config)
        placing = asyncio.to_thread(Controller().place, config.device, models.plan, config.device_draft)
        self._placement, text = await asyncio.gather(placing, asyncio.to_thread(models.load_text))
        self._peer_access = self._placement.peer_access
        self._journal.note(render(self._placement.plan))
        if config.spec_synth_len:
            self._journal.warn(
                f"--spec-synth-len {config.spec_synth_len:g} accepts drafted tokens by chance. "
                "THE OUTPUT IS NOT THE MODEL'S: use this server for benchmarks only."
            )
        self.service = Service(
            model_name=config.model_name,
            tokenizer=text.tokenizer,
            template=_template(config.chat_template_file, text),
            plan=self._placement.plan,
            engine=None,
            status=self._status,
            api_key=api_key,
            cors_origins=config.cors_origins,
            defaults=config.request_defaults,
            vocabulary_size=models.target.vocabulary_size,
        )

    async def start(self) -> None:
        self._watching = asyncio.create_task(self._watch(await self._launch()))

    def check(self) -> None:
        """Raises once restarting has been given up."""
        if self._watching and self._watching.done():
            self._watching.result()

    async def stop(self) -> None:
        if self._watching:
            self._watching.cancel()
        await self._take_down()
        if self._placement:
            await asyncio.to_thread(self._placement.release)

    async def _launch(self) -> ActorGroup:
        self._group = group = ActorGroup(self.service.plan, self._options, self._config.threads, self._journal)
        try:
            await group.load(self._peer_access)
            self.service.engine = EngineClient(await asyncio.to_thread(Link.connect, group.rendezvous, "front"))
            return group
        except ActorFailed as failure:
            if not (failure.blames_transport and self._peer_access):
                raise
            self._journal.warn(f"{failure}. Starting again without peer access between the GPUs.")
        await self._take_down()
        self._peer_access = False
        return await self._launch()

    async def _take_down(self) -> None:
        if self._group:
            if engine := self.service.engine:
                self.service.engine = None
                engine.close()
            await self._group.kill()

    async def _watch(self, group: ActorGroup) -> None:
        backoff = Backoff()
        while True:
            started = time.monotonic()
            drafting = asyncio.create_task(self._keep_drafter(group))
            try:
                failure = await group.run_shards()
            finally:
                drafting.cancel()
            self._journal.warn(f"{failure}. Restarting every actor.")
            await self._take_down()
            await backoff.wait(time.monotonic() - started)
            group = await self._relaunch(backoff)
            self._restarts["shard"] += 1
            self._journal.note("Serving again.")

    async def _relaunch(self, backoff: Backoff) -> ActorGroup:
        for _ in range(_MOST_FAILED_RESTARTS):
            try:
                return await self._launch()
            except (ActorFailed, OSError, EOFError) as failure:
                self._journal.warn(f"The restart failed: {failure}")
                await self._take_down()
                await backoff.wait()
        raise RuntimeError(f"the actors failed to restart {_MOST_FAILED_RESTARTS} times in a row")

    async def _keep_drafter(self, group: ActorGroup) -> None:
        backoff = Backoff()
        while group.draft:
            started = time.monotonic()
            failure: ActorFailed | None = await group.draft.run()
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
        here = ray.get_runtime_context().get_node_id()
        is_local = all(device.node == here for device in self.service.plan.devices)
        if is_local and options["runtime_env"]["env_vars"].items() <= os.environ.items():
            del options["runtime_env"]
        return options

    async def _status(self) -> dict[str, Any]:
        members = self._group.members if self._group else []
        actors = await asyncio.gather(*(member.status() for member in members))
        devices = await asyncio.to_thread(self._usage.read, self.service.plan, actors)
        return {"actors": actors, "devices": devices, "restarts": self._restarts, "peer_access": self._peer_access}


def _template(path: str | None, text: Text) -> ChatTemplate | None:
    """The model's own, unless the user gives a file."""
    if path is None:
        return text.template
    template = ChatTemplate(read_text(Path(path)), text.tokenizer)
    try:
        template.render([{"role": "user", "content": "Hello"}])
    except TemplateError as error:
        raise ConfigError(f"--chat-template-file: {path} fails on a single message: {error}") from None
    return template
