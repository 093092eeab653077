"""One copy of the model: it answers HTTP and owns the actors, which die with it."""

import asyncio
import functools
from pathlib import Path

import ray
from ray import serve
from starlette.types import ASGIApp

from tandem.cluster.config import AppConfig
from tandem.cluster.config.key_variables import refuse_key_variables
from tandem.cluster.deployments.exposure import exposure_warnings, proxy_host
from tandem.cluster.deployments.port_takeover import free_port_for_replica
from tandem.cluster.deployments.router.auth import RequireTicket
from tandem.cluster.deployments.router.deployment import start_reporting
from tandem.cluster.deployments.router.replica_set import Report
from tandem.cluster.process.event_log import Journal
from tandem.cluster.process.kv_store import RayRecords
from tandem.cluster.process.listener import Listener, url_of
from tandem.cluster.supervisor.file_versions import FileVersions
from tandem.placement.controller.nodes import living_nodes, this_node
from tandem.placement.controller.replicas import ReplicaIndex
from tandem.workers.checkpoint.base import CheckpointError


class Replica:
    async def __init__(  # type: ignore[misc]
        self, config: AppConfig, journal_path: Path | None, behind_proxy: bool, build_id: str
    ) -> None:
        """A replica that replaces another has the same `build_id`, and so must find the same model files."""
        # These bring in torch, which the process that builds the application can do without.
        from tandem.cluster.api.http.routes import create_api
        from tandem.cluster.supervisor.placement import settings_for
        from tandem.cluster.supervisor.supervisor import Supervisor

        journal, context = Journal(journal_path), serve.get_replica_context()
        self._supervisor: Supervisor | None = None
        self._listener: Listener | None = None
        self._reporting: asyncio.Task[None] | None = None
        try:
            if behind_proxy and not config.api_key_file:
                refuse_key_variables("give api_key_file in args, or unset the variable")
            if config.replicas == 1:
                await free_port_for_replica(config)
            seat = await asyncio.to_thread(ReplicaIndex.claim, context.app_name, context.world_size)
            versions = FileVersions(RayRecords(f"files/{build_id}"))
            self._supervisor = supervisor = Supervisor(settings_for(config, seat), journal, seat, versions)
            try:
                await supervisor.prepare()
            except CheckpointError as error:
                if len(living_nodes()) == 1:
                    raise
                raise CheckpointError(f"Ray node {this_node()}, where Serve has put a replica: {error}") from None
            if seat.index == 0:
                for warning in await asyncio.to_thread(exposure_warnings, config, behind_proxy):
                    journal.warn(warning)
            host = await asyncio.to_thread(proxy_host, behind_proxy) if config.replicas == 1 else None
            key, origins = supervisor.api_key, config.cors_origins
            api_on = functools.partial(create_api, supervisor.service, api_key=key, cors_origins=origins)
            self._api = api_on(host)
            if config.listen and config.replicas == 1:
                self._listener = Listener(api_on(config.listen[0]), *config.listen)
            await supervisor.start()
            if config.replicas > 1:
                await self._join_router(seat)
        except Exception as error:
            journal.fail(error)
            if self._supervisor:
                await self._supervisor.stop()
            raise

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._api

    async def check_health(self) -> None:
        assert self._supervisor
        self._supervisor.check()

    async def __del__(self) -> None:
        if self._reporting:
            self._reporting.cancel()
        if self._supervisor:
            await self._supervisor.drain()
            if self._listener:
                await self._listener.close()
            await self._supervisor.stop()

    async def _join_router(self, seat: ReplicaIndex) -> None:
        assert self._supervisor
        service, guarded, host = self._supervisor.service, RequireTicket(self._api), ray.util.get_node_ip_address()
        self._listener = Listener(guarded, host, 0)
        url = url_of(host, self._listener.port)
        self._reporting = await start_reporting(
            lambda: Report(seat.index, url, guarded.ticket, service.ready, service.engine.plan.engine_config.parallel)
        )
