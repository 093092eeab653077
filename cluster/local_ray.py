"""Runs an embedded Ray cluster that listens on loopback and contacts nothing outside the machine.

By default, Ray finds its own IP address through a public one, and queries cloud metadata services at every start. Ray
reads its settings at import, so call `confine` before anything imports it.
"""

import logging
import os
import secrets
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tandem.cluster.errors import StartFailed
from tandem.cluster.process.paths import USER_HOME, user_home
from tandem.cluster.process.process_tree import kill_all, with_descendants
from tandem.cluster.ray_compat import init_head
from tandem.kernels.runtime.folders import make_private

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this sets the node's address to 127.0.0.1 on Linux.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",  # A Serve replica opens a gRPC port on every interface.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # Actors see every GPU, and select theirs by UUID.
    "RAY_worker_niceness": "0",
}
_FREE_PORTS = {"AUTOSCALER_METRIC_PORT": "0", "DASHBOARD_METRIC_PORT": "0"}
# On a busy machine, imports alone can outlast Ray's own limits: 30 s for the raylet, and 15 s for Serve's proxy.
_START_SECONDS = {"RAY_raylet_start_wait_time_s": "120", "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "30"}
_OBJECT_STORE_BYTES = 2**27  # Only plans and status pass through the object store.
_MAX_TEMP_ROOT_LENGTH = 22  # Ray's sockets are below this folder, and a socket's path is limited to 107 bytes.


@dataclass(frozen=True)
class LocalRay:
    """The address and the log folder of a running embedded cluster."""

    address: str
    logs: Path


def confine() -> None:
    """Set the environment so that Ray, in this process and its children, stays on loopback and requires a token."""
    if "ray" in sys.modules and any(os.environ.get(name) != value for name, value in _SETTINGS.items()):
        raise RuntimeError("call tandem.cluster.local_ray.confine() before importing ray, which reads settings once")
    os.environ.update(_SETTINGS)
    os.environ.pop("RAY_ADDRESS", None)
    # Ray's agent keeps the counters of every worker that has ever run, so it would grow with each load of a model.
    os.environ.setdefault("RAY_enable_metrics_collection", "0")
    if not os.environ.get("RAY_AUTH_TOKEN"):
        _provide_token(Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or user_home() / ".ray" / "auth_token"))


def own_home(folder: Path) -> dict[str, str]:
    """Return an environment in which `folder` is Ray's HOME, but workers keep the user's caches and packages."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # This file stops Ray's cloud metadata query.
    home = user_home()
    kept = {
        "XDG_CACHE_HOME": home / ".cache",  # Hugging Face keeps its files and token here.
        "TANDEM_CACHE": home / ".cache" / "tandem",
        "CUDA_CACHE_PATH": home / ".nv" / "ComputeCache",
        "PYTHONUSERBASE": site.getuserbase(),
    }
    environment = {name: os.environ.get(name) or str(path) for name, path in kept.items()}
    return environment | {"HOME": str(folder), USER_HOME: str(home), "RAY_TMPDIR": str(folder)}


def make_folder() -> Path:
    """Create a private folder whose path is short enough for Ray's sockets."""
    root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="tandem", dir=root if len(root) <= _MAX_TEMP_ROOT_LENGTH else "/tmp"))


@contextmanager
def local_ray(
    *,
    num_gpus: int | None = None,
    num_cpus: int = 2,
    dashboard_port: int | None = None,
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> Iterator[LocalRay]:
    """Run a one-node cluster with this process as its driver. A machine can run any number of them.

    `num_gpus` overrides the count that Ray detects. `num_cpus` only sets how many workers Ray prestarts, because our
    actors request no CPUs. `dashboard_port` enables the dashboard, which `serve deploy` needs; 0 picks a free port.
    `environment` applies to Ray's processes. `folder` comes from `make_folder` and holds Ray's files. It is kept for
    its logs if the block raises anything but a ValueError, which means bad input.
    """
    confine()
    import ray

    folder = folder or make_folder()
    temp = folder / "r"  # Ray sets mode 777 on the folder that it is given, so that folder lies inside a private one.
    logs = temp / "session_latest" / "logs"
    others = set(psutil.Process().children())
    started: set[psutil.Process] | None = None
    failed = False
    timeouts = {name: os.environ.get(name, seconds) for name, seconds in _START_SECONDS.items()}
    try:
        with _environment({**_FREE_PORTS, **timeouts, **(environment or {}), **own_home(folder)}):
            init_head(
                temp,
                num_cpus=num_cpus,
                num_gpus=num_gpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=dashboard_port is not None,
                dashboard_host="127.0.0.1",
                dashboard_port=dashboard_port,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        started = set(psutil.Process().children()) - others
        yield LocalRay(ray.get_runtime_context().gcs_address, logs)
    except Exception as error:
        failed = not isinstance(error, ValueError)
        if failed and started is None:
            raise StartFailed(f"Ray did not start: {error} Its logs are in {logs}") from error
        raise
    finally:
        # Ray's shutdown misses the dashboard's children, and misses every process after an interrupted start.
        processes = with_descendants(started or set(psutil.Process().children()) - others)
        try:
            ray.shutdown()
        finally:
            kill_all(processes)
        if not failed:
            shutil.rmtree(folder, ignore_errors=True)


def _provide_token(path: Path) -> None:
    """Use Ray's default token file, so that `serve status` and the dashboard accept the user's existing token."""
    try:
        make_private(path.parent)
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as new, suppress(FileExistsError):
                new.write(secrets.token_hex(32))
                new.flush()
                os.link(new.name, path)  # Linking is atomic, in case two servers start at once.
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(path.absolute())
    except OSError:  # The home folder is read-only.
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the block, and restore only those afterwards."""
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
