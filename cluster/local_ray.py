"""An embedded Ray that listens on loopback and contacts nothing outside.

Left alone, Ray finds its own address through a public one and asks cloud metadata services at every start.
It reads its settings when it is imported, so call `confine` before anything imports it.
"""

import functools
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
from tandem.cluster.process.process_tree import kill_all, with_descendants
from tandem.kernels.runtime.folders import make_private

USER_HOME = "TANDEM_USER_HOME"  # what `~` means to the user, in processes that have Ray's HOME

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes the node's address 127.0.0.1
    "RAY_AUTH_MODE": "token",  # a Serve replica opens a gRPC port on every interface
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # actors see every card and bind theirs by UUID
    "RAY_worker_niceness": "0",
}
_FREE_PORTS = {"AUTOSCALER_METRIC_PORT": "0", "DASHBOARD_METRIC_PORT": "0"}
_OBJECT_STORE_BYTES = 2**27  # only plans and status pass through it
_LONGEST_TEMP_ROOT = 22  # Ray's sockets lie below it, and a socket's path may have 107 bytes


@dataclass(frozen=True)
class LocalRay:
    address: str
    dashboard_url: str | None
    logs: Path


def confine() -> None:
    """Keep this process's Ray, and its children's, on loopback and behind a token."""
    if "ray" in sys.modules and any(os.environ.get(name) != value for name, value in _SETTINGS.items()):
        raise RuntimeError("call tandem.cluster.local_ray.confine() before importing ray, which reads settings once")
    os.environ.update(_SETTINGS)
    os.environ.pop("RAY_ADDRESS", None)
    if not os.environ.get("RAY_AUTH_TOKEN"):
        _provide_token(Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or user_home() / ".ray" / "auth_token"))


def user_home() -> Path:
    return Path(os.environ.get(USER_HOME) or Path.home())


def cache_folder() -> Path:
    return Path(os.environ.get("TANDEM_CACHE") or user_home() / ".cache" / "tandem").expanduser().absolute()


def own_home(folder: Path) -> dict[str, str]:
    """The environment that makes `folder` Ray's HOME, while workers keep the user's caches and packages."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks which cloud it is in
    home = user_home()
    kept = {
        "XDG_CACHE_HOME": home / ".cache",  # Hugging Face's files and token
        "TANDEM_CACHE": home / ".cache" / "tandem",
        "TRITON_HOME": home,
        "CUDA_CACHE_PATH": home / ".nv" / "ComputeCache",
        "PYTHONUSERBASE": site.getuserbase(),
    }
    environment = {name: os.environ.get(name) or str(path) for name, path in kept.items()}
    return environment | {"HOME": str(folder), USER_HOME: str(home), "RAY_TMPDIR": str(folder)}


def make_folder() -> Path:
    """A new private folder, with a path short enough for Ray's sockets."""
    root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="tandem", dir=root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp"))


@contextmanager
def local_ray(
    *,
    num_gpus: int | None = None,
    num_cpus: int = 2,
    dashboard_port: int | None = None,
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> Iterator[LocalRay]:
    """Run a one-node cluster, with this process as its driver. Any number of them may run on a machine.

    `num_gpus` overrides the count that Ray detects. `num_cpus` is only how many workers Ray starts ahead of need:
    our actors ask for none. `dashboard_port` adds the dashboard, which `serve deploy` needs; 0 picks a free port.
    `environment` is for Ray's processes. `folder` comes from `make_folder`, and holds Ray's files. It is kept for its
    logs if the block fails, unless by refusing its input.
    """
    confine()
    import ray

    folder = folder or make_folder()
    temp = folder / "r"  # Ray sets mode 777 on the folder that it is given, so that folder lies inside a private one.
    logs = temp / "session_latest" / "logs"
    others = set(psutil.Process().children())
    started: set[psutil.Process] | None = None
    failed = False
    try:
        with _environment({**_FREE_PORTS, **(environment or {}), **own_home(folder)}), _agent_on_a_free_port():
            context = ray.init(
                address="local",
                num_cpus=num_cpus,
                num_gpus=num_gpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=dashboard_port is not None,
                dashboard_host="127.0.0.1",
                dashboard_port=dashboard_port,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=str(temp),
            )
        started = set(psutil.Process().children()) - others
        yield LocalRay(
            address=ray.get_runtime_context().gcs_address,
            dashboard_url=f"http://{context.dashboard_url}" if context.dashboard_url else None,
            logs=logs,
        )
    except Exception as error:
        failed = not isinstance(error, ValueError)
        if failed and started is None:
            raise StartFailed(f"Ray did not start: {error} Its logs are in {logs}") from error
        raise
    finally:
        # Ray's own shutdown misses the dashboard's children, and everything if the start was interrupted.
        processes = with_descendants(started or set(psutil.Process().children()) - others)
        try:
            ray.shutdown()
        finally:
            kill_all(processes)
        if not failed:
            shutil.rmtree(folder, ignore_errors=True)


def _provide_token(path: Path) -> None:
    """Use Ray's usual token file, so that `serve status` and the dashboard take the token the user already has."""
    try:
        make_private(path.parent)
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as new, suppress(FileExistsError):
                new.write(secrets.token_hex(32))
                new.flush()
                os.link(new.name, path)  # whole or not at all, should two servers start at once
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(path.absolute())
    except OSError:  # a read-only home
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


@contextmanager
def _agent_on_a_free_port() -> Iterator[None]:
    """`ray.init` has no setting for it. On Ray's fixed port, only a machine's first cluster could show its logs."""
    from ray._private.parameter import RayParams

    usual = RayParams.__init__
    RayParams.__init__ = functools.partialmethod(usual, dashboard_agent_listen_port=0)  # type: ignore
    try:
        yield
    finally:
        RayParams.__init__ = usual  # type: ignore[method-assign]


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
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
