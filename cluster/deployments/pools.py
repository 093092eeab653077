"""Builds a replica's pool from its settings: one model that loads at the start, or several that load on demand."""

import asyncio
from contextlib import suppress
from pathlib import Path

from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.pool.model import Loader, PooledModel
from tandem.cluster.api.pool.pool import ModelPool
from tandem.cluster.config import AppConfig
from tandem.cluster.deployments.catalog import read_catalog
from tandem.cluster.deployments.model_loader import ModelLoader, RefusedModel
from tandem.cluster.process.event_log import EventLog, ModelEvents
from tandem.cluster.supervisor.neighbours import Neighbours
from tandem.cluster.supervisor.placement import Placer
from tandem.cluster.supervisor.spare_actors import SpareActors
from tandem.placement.controller.nodes import living_nodes, this_node
from tandem.placement.controller.replicas import ReplicaIndex
from tandem.workers.checkpoint.base import CheckpointError


async def pool_of_one(config: AppConfig, events: EventLog, replica: ReplicaIndex, build_id: str) -> ModelPool:
    """Open the model and reserve its devices, so that every refusal comes before any actor starts."""
    spares = SpareActors() if config.sleep_idle_seconds else None
    loader = ModelLoader(config, events, Placer(replica, Neighbours()), spares)
    try:
        service = await loader.prepare(build_id)
    except Exception as error:
        await loader.stop()
        if not isinstance(error, CheckpointError) or len(living_nodes()) == 1:
            raise
        raise CheckpointError(f"Ray node {this_node()}, where Serve has put a replica: {error}") from None
    model = PooledModel(config.model_name, loader, (), config.sleep_idle_seconds, state="loaded", service=service)
    return ModelPool([model], by_name=False, max_queue=config.max_queue, events=events)


async def pool_of_several(config: AppConfig, log_path: Path | None, replica: ReplicaIndex) -> ModelPool:
    entries, models = await asyncio.to_thread(read_catalog, config), []
    placer, spares = Placer(replica, Neighbours.of_server(config)), SpareActors()
    spares.refill(shards=1, drafts=int(any(entry.config and entry.config.model_draft for entry in entries)))
    for entry in entries:
        events = ModelEvents(log_path, entry.name)
        loader: Loader
        if entry.config:
            loader, idle = ModelLoader(entry.config, events, placer, spares), entry.config.sleep_idle_seconds
        else:
            loader, idle = RefusedModel(entry.error or ""), None
            events.warn(f"it cannot be served: {entry.error}")
        if entry.note:
            events.note(entry.note)
        models.append(PooledModel(entry.name, loader, entry.aliases, idle, entry.load_on_startup, error=entry.error))
    return ModelPool(
        models,
        by_name=True,
        max_loaded=config.models_max,
        max_queue=config.max_queue,
        autoload=not config.no_models_autoload,
        events=EventLog(log_path),
    )


async def start_pool(pool: ModelPool) -> None:
    """Load what is to be loaded at the start. Only a single model's failure is the server's."""
    for model in pool.models.values():
        if not pool.by_name:
            await model.loader.start()
        elif model.load_on_startup:
            with suppress(ApiError):
                await pool.load(model)
    pool.start()
