"""Builds the Serve application. Serve configs name it as `tandem.cluster.app:build`, and `tandem serve` runs it too."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray import serve

from tandem.cluster.config import AppConfig
from tandem.cluster.deployments.ports import CLOSING_SECONDS
from tandem.cluster.deployments.replica import Replica
from tandem.cluster.deployments.router.deployment import ROUTER, Router
from tandem.cluster.errors import ConfigError
from tandem.cluster.process.event_log import LOG_FOLDER_VARIABLE, log_path_for

REPLICA = "Tandem"
REVISION = "revision"  # Serve restarts an application only when its args change. This arg exists to force that.


def build(args: Mapping[str, Any]) -> serve.Application:
    """Build the application from a Serve config's `args`.

    It opens no file, because Serve may call it on a node that has neither the models nor the GPUs.
    """
    folder = os.environ.get(LOG_FOLDER_VARIABLE)
    return bind(parse_args(args), log_path_for(Path(folder), args) if folder else None)


def parse_args(args: Mapping[str, Any]) -> AppConfig:
    config = AppConfig.parse({name: value for name, value in args.items() if name != REVISION})
    if "api_key_file" in config.model_fields_set and not config.api_key_file:
        raise ConfigError("api_key_file: it is empty; name a file, or remove it to serve without a key")
    return config


def bind(config: AppConfig, log_path: Path | None = None, node: str | None = None) -> serve.Application:
    """Bind the deployments: one replica alone, or several behind the router.

    `log_path` is the event log's file. `node` is the id of the Ray node on which `tandem serve` runs.
    """
    options: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": 0} | ({"label_selector": {"ray.io/node-id": node}} if node else {}),
        "max_ongoing_requests": 10_000,  # The engine has its own queue. Serve's default of 5 would cap the batch.
        "max_constructor_retry_count": 1,  # A retry would only repeat the refusal.
        "rolling_update_percentage": 1.0,  # Otherwise an old replica holds the GPUs that a new one waits for.
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": config.drain_timeout + config.save_seconds + CLOSING_SECONDS,
        "logging_config": {"enable_access_log": False},
    }
    arguments = config, log_path, node is None, secrets.token_hex(8)
    if config.replicas == 1:
        return serve.deployment(serve.ingress()(Replica), name=REPLICA, **options).bind(*arguments)
    replicas = serve.deployment(Replica, name=REPLICA, num_replicas=config.replicas, **options).bind(*arguments)
    router = serve.deployment(serve.ingress()(Router), name=ROUTER, **options)
    return router.bind(config, log_path, replicas, node is None)
