"""The `Tandem` deployment. A replica pairs the HTTP API with a pool of models, whose actors die with the replica."""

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
from tandem.cluster.ray_compat import start_deleting_application
from tandem.placement.controller.replicas import ReplicaIndex

# The API and the supervisor import torch. The process that only builds the application is spared that import.
if TYPE_CHECKING:
    from tandem.cluster.api.pool.pool import ModelPool


class Replica:
    """One copy of the model, or several models that load on demand, served over HTTP."""

    _pool: "ModelPool | None" = None
    _listener: Listener | None = None
    _reporting: asyncio.Task[None] | None = None

    async def __init__(  # type: ignore[misc]
        self, config: AppConfig, log_path: Path | None, behind_proxy: bool, build_id: str
    ) -> None:
        """A replica that replaces another has the same `build_id`, and must find the same model files."""
        from tandem.cluster.api.http.request_log import RequestLog
        from tandem.cluster.api.http.routes import create_api
        from tandem.cluster.deployments.pools import pool_of_one, pool_of_several, start_pool

        def api_on(host: str | None) -> ASGIApp:
            request_log.attach(api := create_api(pool, host, api_key=api_key, cors_origins=config.cors_origins))
            return api

        events, context = EventLog(log_path), serve.get_replica_context()
        if log_path and has_launcher(log_path):
            self._following_launcher = asyncio.create_task(self._exit_with_launcher(log_path))
        try:
            if behind_proxy and not config.api_key_file:
                refuse_key_variables("give api_key_file in args, or unset the variable")
            if config.replicas == 1:
                await free_port_for_replica(config)
            replica = await asyncio.to_thread(ReplicaIndex.claim, context.app_name, context.world_size)
            api_key, request_log = config.read_api_key(), RequestLog(config, events)
            config.check_log_files()
            if config.has_several_models:
                self._pool = pool = await pool_of_several(config, log_path, replica)
            else:
                self._pool = pool = await pool_of_one(config, events, replica, build_id)
            if replica.index == 0:
                for warning in await asyncio.to_thread(exposure_warnings, config, behind_proxy):
                    events.warn(warning)
            self._api = api_on(await asyncio.to_thread(proxy_host, behind_proxy) if config.replicas == 1 else None)
            if config.listen and config.replicas == 1:
                self._listener = Listener(api_on(config.listen[0]), *config.listen)
            await start_pool(pool)
            if config.replicas > 1:
                await self._join_router(pool, replica.index)
        except Exception as error:
            events.fail(error)
            if self._pool:
                await self._pool.close(drain=False)
            raise

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._api

    async def check_health(self) -> None:
        """With several models, one that has failed is unloaded, and the others go on."""
        if self._pool and not self._pool.by_name:
            self._pool.latest.loader.check_health()

    async def __del__(self) -> None:
        """Refuse new requests, let the running ones finish, and stop the actors. Serve awaits this method."""
        if self._reporting:
            self._reporting.cancel()
        if self._pool:
            await self._pool.close()
        if self._listener:
            await self._listener.close()

    async def _join_router(self, pool: "ModelPool", index: int) -> None:
        """Open a port that only the router may use, and start reporting to the router."""
        guarded, host = RequireRouterToken(self._api), ray.util.get_node_ip_address()
        self._listener = Listener(guarded, host, 0)
        url, model = url_of(host, self._listener.port), pool.latest

        def report() -> ReplicaReport:
            assert model.service
            slots = model.service.engine.plan.engine_config.parallel
            return ReplicaReport(index, url, guarded.token, model.available, slots)

        self._reporting = await start_reporting(report)

    async def _exit_with_launcher(self, log_path: Path) -> None:
        """Delete the application when `tandem serve` exits, or Serve would hold the GPUs forever."""
        await wait_for_launcher_exit(log_path)
        shutil.rmtree(log_path.parent, ignore_errors=True)  # The launcher's folder may hold the API key.
        if self._pool:
            await self._pool.close(drain=False)
        await asyncio.to_thread(start_deleting_application, serve.get_replica_context().app_name)
