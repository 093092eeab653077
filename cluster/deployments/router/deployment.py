"""The `Router` deployment, and the reports that replicas send to it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.types import ASGIApp

from tandem.cluster.api.http.access import restrict_access
from tandem.cluster.config import AppConfig
from tandem.cluster.deployments.ports import free_port_for_replica, proxy_host
from tandem.cluster.deployments.router.proxy import ReverseProxy
from tandem.cluster.deployments.router.replica_set import REPORT_SECONDS, ReplicaReport, ReplicaSet
from tandem.cluster.process.event_log import EventLog
from tandem.cluster.process.listener import Listener

ROUTER = "Router"

_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 5
_FINAL_ERRORS_SECONDS = 2  # The router outlives the replicas' drain, to forward their last errors.


class Router:
    """Checks access, and forwards each request to a replica's own port."""

    async def __init__(  # type: ignore[misc]
        self, config: AppConfig, log_path: Path | None, replicas: DeploymentHandle, behind_proxy: bool = False
    ) -> None:
        """`replicas` only adds them to the application. Through the handle, each chunk would be a Ray message."""
        self._drain_seconds, self._replica_set = config.drain_timeout + _FINAL_ERRORS_SECONDS, ReplicaSet()
        self._proxy = ReverseProxy(self._replica_set)
        self._listener: Listener | None = None

        def create_api(key: str | None, host: str) -> ASGIApp:
            api = Starlette()
            api.router.default = self._proxy
            restrict_access(api, key, config.cors_origins, host)  # A refused request's body is never read.
            return api

        try:
            key = config.read_api_key()
            self._api = create_api(key, await asyncio.to_thread(proxy_host, behind_proxy))
            if config.listen:
                await free_port_for_replica(config)
                self._listener = Listener(create_api(key, config.listen[0]), *config.listen)
        except Exception as error:
            EventLog(log_path).fail(error)
            raise

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._api

    async def update(self, report: ReplicaReport) -> None:
        self._replica_set.update(report)

    async def __del__(self) -> None:
        deadline = time.monotonic() + self._drain_seconds
        while self._proxy.in_flight and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        if self._listener:
            await self._listener.close()
        await self._proxy.close()


async def start_reporting(report: Callable[[], ReplicaReport]) -> asyncio.Task[None]:
    """Report this replica to the router every second, so that a restarted router soon knows it again."""
    router = serve.get_deployment_handle(ROUTER, serve.get_replica_context().app_name)

    async def send_report() -> None:
        with suppress(Exception):  # The router is starting, or has died.
            await asyncio.wait_for(router.update.remote(report()), _ANSWER_SECONDS)

    async def keep_reporting() -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            await send_report()

    await send_report()
    return asyncio.create_task(keep_reporting())
