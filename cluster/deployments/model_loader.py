"""Opens one model's files, and starts and stops its actors for the pool."""

import asyncio
import secrets

import ray

from tandem.cluster.api.generation.served_model import ServedModel
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.pool.model import Loader
from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.cluster.planning.chat_template import choose_template
from tandem.cluster.planning.generation_config import request_defaults
from tandem.cluster.planning.models import Models
from tandem.cluster.process.event_log import EventLog
from tandem.cluster.ray_compat import GcsStore
from tandem.cluster.supervisor.file_versions import FileVersions
from tandem.cluster.supervisor.placement import Placer
from tandem.cluster.supervisor.spare_actors import SpareActors
from tandem.cluster.supervisor.supervisor import Supervisor
from tandem.workers.sources.stamps import Stamps, stamps_of


class ModelLoader(Loader):
    """The headers, the tokenizer and the supervisor are kept from load to load, unless the files change."""

    def __init__(self, config: Config, events: EventLog, placer: Placer, spares: SpareActors | None) -> None:
        self._supervisor: Supervisor | None = None
        self._config, self._events, self._placer, self._spares = config, events, placer, spares
        self._service: Service | None = None
        self._models: Models | None = None
        self._stamps: Stamps | None = None

    async def prepare(self, build_id: str) -> Service:
        """Open the model and reserve its devices, as a server of one model does at its start.

        A replica that replaces another has the same `build_id`, and must find the same files.
        """
        models, supervisor, stamps = await self._open_files(build_id)
        self._supervisor = supervisor
        _, model = await asyncio.gather(supervisor.place(), asyncio.to_thread(self._served_model, models))
        return self._keep(models, model, supervisor, stamps)

    async def open(self) -> None:
        if self._models and self._stamps == await asyncio.to_thread(_stamps_of, self._models):
            return
        await asyncio.to_thread(self._config.check_cache_disk)
        models, supervisor, stamps = await self._open_files(secrets.token_hex(8))
        self._keep(models, await asyncio.to_thread(self._served_model, models), supervisor, stamps)

    async def place(self) -> None:
        assert self._supervisor
        await self._supervisor.place()

    async def start(self) -> Service:
        assert self._supervisor and self._service
        await self._supervisor.start()
        return self._service

    async def drain(self) -> None:
        if self._supervisor:
            await self._supervisor.drain()

    async def stop(self) -> None:
        if self._supervisor:
            await self._supervisor.stop()

    def check_health(self) -> None:
        if self._supervisor:
            self._supervisor.check_health()

    async def _open_files(self, version: str) -> tuple[Models, Supervisor, Stamps]:
        models, versions = await asyncio.to_thread(Models, self._config), FileVersions(GcsStore(f"files/{version}"))
        stamps = await asyncio.to_thread(_stamps_of, models)
        await asyncio.to_thread(versions.check_replica, ray.get_runtime_context().get_node_id(), models.checkpoints)
        return models, Supervisor(self._config, models, self._events, self._placer, versions, self._spares), stamps

    def _served_model(self, models: Models) -> ServedModel:
        config, (tokenizer, own) = self._config, models.load_text()
        return ServedModel(
            name=config.model_name,
            tokenizer=tokenizer,
            template=choose_template(config, tokenizer, own),
            vocab_size=models.target.vocabulary_size,
            defaults=request_defaults(config, models.target.checkpoint),
            images=models.vision.processor(config, tokenizer) if models.vision else None,
        )

    def _keep(self, models: Models, model: ServedModel, supervisor: Supervisor, stamps: Stamps) -> Service:
        if length := self._config.spec_synth_len:
            self._events.warn(
                f"--spec-synth-len {length:g} accepts drafted tokens by chance. "
                "THE OUTPUT IS NOT THE MODEL'S: use this server for benchmarks only."
            )
        service = Service(model, supervisor, self._config.max_queue)
        if self._service:
            service.metrics = self._service.metrics
        self._models, self._stamps, self._supervisor, self._service = models, stamps, supervisor, service
        return service


class RefusedModel(Loader):
    """Stands for a model whose settings are refused, so that its requests learn why."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    async def open(self) -> None:
        raise ConfigError(self._reason)


def _stamps_of(models: Models) -> Stamps:
    return stamps_of([each.path for each in models.checkpoints])
