"""The router as a Serve deployment, and a replica's reports to it."""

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
from tandem.cluster.deployments.exposure import proxy_host
from tandem.cluster.deployments.port_takeover import free_port_for_replica
from tandem.cluster.deployments.router.proxy import Relay
from tandem.cluster.deployments.router.replica_set import REPORT_SECONDS, Report, Roster
from tandem.cluster.process.event_log import Journal
from tandem.cluster.process.listener import Listener

ROUTER = "Router"

_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 5
_LAST_WORDS_SECONDS = 2  # for the errors that end the requests which a replica gives up


class Router:
    async def __init__(  # type: ignore[misc]
        self, config: AppConfig, journal_path: Path | None, replicas: DeploymentHandle, behind_proxy: bool = False
    ) -> None:
        """`replicas` only makes them part of the application: through a handle, each chunk would be a Ray message."""
        self._drain_seconds, self._roster = config.drain_timeout + _LAST_WORDS_SECONDS, Roster()
        self._relay = Relay(self._roster)
        self._listener: Listener | None = None

        def create_api(key: str | None, host: str) -> ASGIApp:
            api = Starlette()
            api.router.default = self._relay
            restrict_access(api, key, config.cors_origins, host)  # A stranger's body is not even read.
            return api

        try:
            key = config.read_api_key()
            self._api = create_api(key, await asyncio.to_thread(proxy_host, behind_proxy))
            if config.listen:
                await free_port_for_replica(config)
                self._listener = Listener(create_api(key, config.listen[0]), *config.listen)
        except Exception as error:
            Journal(journal_path).fail(error)
            raise

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._api

    async def hear(self, report: Report) -> None:
        self._roster.hear(report)

    async def __del__(self) -> None:
        deadline = time.monotonic() + self._drain_seconds
        while self._relay.in_flight and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        if self._listener:
            await self._listener.close()
        await self._relay.close()


async def start_reporting(report: Callable[[], Report]) -> asyncio.Task[None]:
    """From a replica, until cancelled. A router that has restarted learns of it within a second."""
    router = serve.get_deployment_handle(ROUTER, serve.get_replica_context().app_name)

    async def tell() -> None:
        with suppress(Exception):  # The router is starting, or has died.
            await asyncio.wait_for(router.hear.remote(report()), _ANSWER_SECONDS)

    async def keep_telling() -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            await tell()

    await tell()
    return asyncio.create_task(keep_telling())
