"""The Serve application: `import_path: tandem.cluster.app:build`. `tandem serve` runs the same one."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from tandem.cluster.config import AppConfig
from tandem.cluster.journal import JOURNAL_VARIABLE, Journal
from tandem.cluster.listener import Listener


@serve.ingress()
class Tandem:
    """The one replica: it answers HTTP and owns the actors, which die with it."""

    async def __init__(self, config: AppConfig, journal_path: Path | None) -> None:  # type: ignore[misc]
        # These bring in torch, which the process that builds the application can do without.
        from tandem.cluster.api.routes import create_api
        from tandem.cluster.supervisor import Supervisor

        journal = Journal(journal_path)
        self._supervisor = Supervisor(config, journal)
        self._listener: Listener | None = None
        try:
            await self._supervisor.prepare()
            self._api = create_api(self._supervisor.service)
            if config.listen:
                self._listener = Listener(self._api, *config.listen)
            await self._supervisor.start()
        except Exception as error:
            journal.fail(error)
            await self._supervisor.stop()
            raise

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._api

    async def check_health(self) -> None:
        self._supervisor.check()

    async def __del__(self) -> None:
        await self._supervisor.drain()
        if self._listener:
            await self._listener.close()
        await self._supervisor.stop()


def build(args: Mapping[str, Any]) -> serve.Application:
    """It opens no file: Serve may call it on a node that has neither the models nor the GPUs."""
    journal = os.environ.get(JOURNAL_VARIABLE)
    return bind(AppConfig.parse(args), Path(journal) if journal else None)


def bind(config: AppConfig, journal: Path | None = None, node: str | None = None) -> serve.Application:
    """`journal` is a file for progress and warnings; `node` is the id of the Ray node that must hold the replica."""
    deployment = serve.deployment(
        Tandem,
        ray_actor_options={"num_cpus": 0} | ({"label_selector": {"ray.io/node-id": node}} if node else {}),
        max_ongoing_requests=10_000,  # The engine queues; Serve's default of 5 would cap the batch.
        max_constructor_retry_count=1,  # A refusal would only be repeated.
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=config.drain_timeout + 10,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(config, journal)
