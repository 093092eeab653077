"""Wrappers for everything that Tandem needs from Ray and that Ray's public API lacks.

No other module uses a private name of Ray's. Check this file before raising the bound on Ray in pyproject.toml.
Ray is imported inside the functions, because `local_ray.confine` must run before the first import.
"""

from functools import partialmethod
from pathlib import Path
from typing import Any
from unittest import mock


def init_head(temp_dir: Path, **options: Any) -> None:
    """Start a new cluster with `ray.init`, with its files in `temp_dir` and its dashboard agent on a free port.

    `ray.init` has no setting for the port. On the fixed default, only a machine's first cluster could show its logs.
    """
    import ray
    from ray._private.parameter import RayParams

    with mock.patch.object(RayParams, "__init__", partialmethod(RayParams.__init__, dashboard_agent_listen_port=0)):
        ray.init(address="local", _temp_dir=str(temp_dir), **options)


def proxy_address() -> tuple[str, int] | None:
    """Return the host and port of Serve's HTTP proxy, or None if it is disabled. This call blocks."""
    from ray.serve.context import _get_global_client

    client = _get_global_client()
    assert client
    if client.get_serve_details()["proxy_location"] == "Disabled":
        return None
    return client.http_config.host, client.http_config.port


def start_deleting_application(name: str) -> None:
    """Ask Serve to delete an application, and return without waiting for its replicas to stop."""
    from ray import serve

    serve.delete(name, _blocking=False)


def serve_rest_client(dashboard_url: str) -> Any:
    """Return the client of Serve's REST API that `serve deploy` uses."""
    from ray.dashboard.modules.serve.sdk import ServeSubmissionClient

    return ServeSubmissionClient(dashboard_url)


class GcsStore:
    """A dictionary of small values in Ray's GCS, where they outlive a replica. Every call blocks."""

    def __init__(self, scope: str) -> None:
        from ray.experimental import internal_kv

        self._store, self._prefix = internal_kv, f"tandem/{scope}/"

    def get(self, key: str) -> bytes | None:
        return self._store._internal_kv_get(self._prefix + key)

    def __setitem__(self, key: str, value: bytes) -> None:
        self._store._internal_kv_put(self._prefix + key, value)

    def setdefault(self, key: str, value: bytes) -> bytes:
        self._store._internal_kv_put(self._prefix + key, value, overwrite=False)
        return self.get(key) or value
