"""The `Tandem` deployment. A replica pairs the HTTP API with a supervisor, whose actors die with the replica."""

import asyncio
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import ray
from ray import serve
from starlette.types import ASGIApp

from tandem.cluster.config import AppConfig
from tandem.cluster.config.key_variables import refuse_key_variables
from tandem.cluster.deployments.ports import exposure_warnings, free_port_for_replica, proxy_host
from tandem.cluster.deployments.router.deployment import start_reporting
from tandem.cluster.deployments.router.proxy import RequireRouterToken
from tandem.cluster.deployments.router.replica_set import ReplicaReport
from tandem.cluster.process.event_log import EventLog
from tandem.cluster.process.launcher_lock import has_launcher, wait_for_launcher_exit
from tandem.cluster.process.listener import Listener, url_of
from tandem.cluster.ray_compat import GcsStore, start_deleting_application
from tandem.cluster.supervisor.file_versions import FileVersions
from tandem.placement.controller.nodes import living_nodes, this_node
from tandem.placement.controller.replicas import ReplicaIndex
from tandem.workers.checkpoint.base import CheckpointError

# The API and the supervisor import torch. The process that only builds the application is spared that import.
if TYPE_CHECKING:
    from tandem.cluster.api.generation.service import Service
    from tandem.cluster.supervisor.supervisor import Supervisor


class Replica:
    """One copy of the model, served over HTTP."""

    _supervisor: "Supervisor | None" = None
    _service: "Service | None" = None
    _listener: Listener | None = None
    _reporting: asyncio.Task[None] | None = None

    async def __init__(  # type: ignore[misc]
        self, config: AppConfig, log_path: Path | None, behind_proxy: bool, build_id: str
    ) -> None:
        """A replica that replaces another has the same `build_id`, and must find the same model files."""
        from tandem.cluster.api.http.routes import create_api

        def api_on(host: str | None) -> ASGIApp:
            return create_api(service, host, api_key=api_key, cors_origins=config.cors_origins)

        events, context = EventLog(log_path), serve.get_replica_context()
        if log_path and has_launcher(log_path):
            self._following_launcher = asyncio.create_task(self._exit_with_launcher(log_path))
        try:
            if behind_proxy and not config.api_key_file:
                refuse_key_variables("give api_key_file in args, or unset the variable")
            if config.replicas == 1:
                await free_port_for_replica(config)
            replica = await asyncio.to_thread(ReplicaIndex.claim, context.app_name, context.world_size)
            api_key = config.read_api_key()
            try:
                self._service = service = await self._prepare(config, events, replica, build_id)
            except CheckpointError as error:
                if len(living_nodes()) == 1:
                    raise
                raise CheckpointError(f"Ray node {this_node()}, where Serve has put a replica: {error}") from None
            if replica.index == 0:
                for warning in await asyncio.to_thread(exposure_warnings, config, behind_proxy):
                    events.warn(warning)
            self._api = api_on(await asyncio.to_thread(proxy_host, behind_proxy) if config.replicas == 1 else None)
            if config.listen and config.replicas == 1:
                self._listener = Listener(api_on(config.listen[0]), *config.listen)
            assert self._supervisor
            await self._supervisor.start()
            if config.replicas > 1:
                await self._join_router(service, replica.index)
        except Exception as error:
            events.fail(error)
            if self._supervisor:
                await self._supervisor.stop()
            raise

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._api

    async def check_health(self) -> None:
        assert self._supervisor
        self._supervisor.check_health()

    async def __del__(self) -> None:
        """Refuse new requests, let the running ones finish, and stop the actors. Serve awaits this method."""
        if self._reporting:
            self._reporting.cancel()
        if self._service:
            self._service.draining = True
        if self._supervisor:
            await self._supervisor.drain()
            if self._listener:
                await self._listener.close()
            await self._supervisor.stop()

    async def _prepare(self, config: AppConfig, events: EventLog, replica: ReplicaIndex, build_id: str) -> "Service":
        """Open the model and reserve its devices, so that every refusal comes before any actor starts."""
        from tandem.cluster.api.generation.served_model import ServedModel
        from tandem.cluster.api.generation.service import Service
        from tandem.cluster.planning.chat_template import choose_template
        from tandem.cluster.planning.generation_config import request_defaults
        from tandem.cluster.planning.models import Models
        from tandem.cluster.supervisor.supervisor import Supervisor

        models, versions = await asyncio.to_thread(Models, config), FileVersions(GcsStore(f"files/{build_id}"))
        await asyncio.to_thread(versions.check_replica, ray.get_runtime_context().get_node_id(), models.checkpoints)
        self._supervisor = Supervisor(config, models, events, replica, versions)
        _, (tokenizer, own) = await asyncio.gather(self._supervisor.place(), asyncio.to_thread(models.load_text))
        if config.spec_synth_len:
            events.warn(
                f"--spec-synth-len {config.spec_synth_len:g} accepts drafted tokens by chance. "
                "THE OUTPUT IS NOT THE MODEL'S: use this server for benchmarks only."
            )
        model = ServedModel(
            name=config.model_name,
            tokenizer=tokenizer,
            template=choose_template(config, tokenizer, own),
            vocab_size=models.target.vocabulary_size,
            defaults=request_defaults(config, models.target.checkpoint),
        )
        return Service(model, self._supervisor, config.max_queue)

    async def _join_router(self, service: "Service", index: int) -> None:
        """Open a port that only the router may use, and start reporting to the router."""
        guarded, host = RequireRouterToken(self._api), ray.util.get_node_ip_address()
        self._listener = Listener(guarded, host, 0)
        url = url_of(host, self._listener.port)
        self._reporting = await start_reporting(
            lambda: ReplicaReport(index, url, guarded.token, service.ready, service.engine.plan.engine_config.parallel)
        )

    async def _exit_with_launcher(self, log_path: Path) -> None:
        """Delete the application when `tandem serve` exits, or Serve would hold the GPUs forever."""
        await wait_for_launcher_exit(log_path)
        shutil.rmtree(log_path.parent, ignore_errors=True)  # The launcher's folder may hold the API key.
        if self._supervisor:
            await self._supervisor.stop()
        await asyncio.to_thread(start_deleting_application, serve.get_replica_context().app_name)
