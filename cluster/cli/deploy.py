"""Implements `tandem deploy`, which applies a Serve config to a loopback Ray cluster that outlives the command.

Run as a module, this file is the daemon that keeps the cluster alive.
"""

import os
import subprocess
import sys
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import psutil

from tandem.cluster.config.key_variables import OTHERS, OWN
from tandem.cluster.errors import ConfigError, StartFailed
from tandem.cluster.local_ray import confine, local_ray, make_folder
from tandem.cluster.process import console, event_log, listener, paths
from tandem.cluster.process.shutdown import ShutdownGuard, until_interrupted
from tandem.cluster.ray_compat import serve_rest_client
from tandem.cluster.server import SERVE_ENVIRONMENT
from tandem.kernels.runtime.folders import keep_private

_POLL_SECONDS = 0.5
_STOP_SECONDS = 60
_CLEAN_UP_SECONDS = 10


def deploy(config_path: str, dashboard_port: int) -> None:
    """Apply the config and wait until every application is healthy. On failure, the previous config is restored."""
    confine()
    from tandem.cluster.cli import serve_config  # It imports Ray, so it follows `confine`.

    config = serve_config.read_serve_config(config_path)
    host, port = config["http_options"]["host"], config["http_options"]["port"]
    is_new = _daemon(dashboard_port) is None
    if is_new:
        listener.bind(host, port).close()
    running = {} if is_new else _call_serve(dashboard_port, "get_serve_details")
    serve_config.refuse_fixed_changes(config, running)
    for application in serve_config.tandem_applications(config):
        application["args"] = serve_config.checked_args(application)
        for name in (OWN, *OTHERS):
            if os.environ.pop(name, None):  # Ray's processes must not inherit it.
                print(f"Note: {name} is not used, because the config gives api_key_file.", file=sys.stderr)
    try:
        if is_new:
            _start_daemon(dashboard_port)
        _apply_or_restore(config, running.get("applications", {}), dashboard_port)
    except BaseException:
        if is_new:
            _stop_daemon(dashboard_port)
        raise
    print(f"\nServing at {listener.url_of(host, port)}/v1")
    print(f"Ray's dashboard is at {_dashboard(dashboard_port)}. `tandem undeploy` stops everything.")


def undeploy(dashboard_port: int) -> None:
    stopped = _stop_daemon(dashboard_port)
    print("Stopped." if stopped else f"`tandem deploy` has no cluster with its dashboard on port {dashboard_port}.")


def _apply_or_restore(config: Mapping[str, Any], before: Mapping[str, Any], dashboard_port: int) -> None:
    """Apply the config, or else restore the old one. A plan can fail only after the old GPUs were released."""
    try:
        _apply(config, dashboard_port)
    except (ConfigError, StartFailed) as failure:
        if not (healthy := [name for name, each in before.items() if each["status"] == "RUNNING"]):
            raise
        print("The new config cannot be served. Restoring the previous one.", flush=True)
        kept = [each.get("deployed_app_config") for each in before.values() if each["status"] != "DEPLOY_FAILED"]
        try:
            _apply({**config, "applications": list(filter(None, kept))}, dashboard_port, healthy)
        except (ConfigError, StartFailed) as second:
            raise StartFailed(f"{failure}\nThe previous config could not be restored: {second}") from None
        raise StartFailed(f"{failure}\nThe previous config is being served again.") from None


def _apply(config: Mapping[str, Any], dashboard_port: int, awaited: Collection[str] | None = None) -> None:
    """Submit the config, and wait until the `awaited` applications, by default all, are running."""
    log_paths = {
        event_log.log_path_for(_state_folder(dashboard_port), each.get("args", {})) for each in config["applications"]
    }
    with ExitStack() as stack:
        views = [stack.enter_context(closing(console.ConsoleView(log_path))) for log_path in log_paths]
        _call_serve(dashboard_port, "deploy_applications", config)
        while True:
            found = _call_serve(dashboard_port, "get_serve_details")["applications"]
            applications = [each for name, each in found.items() if awaited is None or name in awaited]
            for view in views:
                view.update()
            for application in applications:
                if application["status"] == "DEPLOY_FAILED":
                    raise StartFailed(_why_failed(application))
            if all(application["status"] == "RUNNING" for application in applications):
                return
            time.sleep(_POLL_SECONDS)


def _call_serve(dashboard_port: int, method: str, *arguments: object) -> Any:
    """Call a method of Serve's REST client."""
    try:
        return getattr(serve_rest_client(_dashboard(dashboard_port)), method)(*arguments)
    except RuntimeError as error:
        raise StartFailed(f"Serve refused the request: {error}") from None
    except OSError as error:
        raise StartFailed(f"Ray does not answer: {error} See {_state_folder(dashboard_port) / 'log'}") from None


def _why_failed(application: dict[str, Any]) -> str:
    messages = [application["message"], *(each["message"] for each in application["deployments"].values())]
    return "\n".join(filter(None, messages))


def _dashboard(port: int) -> str:
    return listener.url_of("127.0.0.1", port)


def _state_folder(dashboard_port: int) -> Path:
    """Return the folder that holds a cluster's pid file and logs."""
    return paths.cache_folder() / "clusters" / str(dashboard_port)


def _daemon(dashboard_port: int) -> psutil.Process | None:
    """Return the cluster's daemon, if it is running."""
    with suppress(OSError, ValueError, psutil.Error):
        process = psutil.Process(int((_state_folder(dashboard_port) / "pid").read_text()))
        # Another process may have reused the pid.
        if fnmatchcase(" ".join(process.cmdline()[1:]), f"-m tandem.*.deploy {dashboard_port}"):
            return process
    return None


def _start_daemon(dashboard_port: int) -> None:
    listener.bind("127.0.0.1", dashboard_port).close()
    print("Starting Ray.", flush=True)
    state = _state_folder(dashboard_port)
    keep_private(state)
    for log_path in state.glob("events-*"):
        log_path.unlink()
    with (state / "log").open("wb") as log:
        daemon = subprocess.Popen(
            [sys.executable, "-m", __name__, str(dashboard_port)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    (state / "pid").write_text(str(daemon.pid))
    assert daemon.stdout
    if b"ready\n" not in daemon.stdout:
        raise StartFailed(f"Ray did not start; see {state / 'log'}")


def _stop_daemon(dashboard_port: int) -> bool:
    """Stop the daemon and its cluster. Return whether one was running."""
    daemon = _daemon(dashboard_port)
    if daemon:
        daemon.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        while _daemon(dashboard_port):
            if time.monotonic() > deadline:
                daemon.kill()
            time.sleep(0.05)
    return daemon is not None


def _run_daemon(dashboard_port: int) -> None:
    environment = SERVE_ENVIRONMENT | {event_log.LOG_FOLDER_VARIABLE: str(_state_folder(dashboard_port))}
    guard = ShutdownGuard("tandem deploy", _CLEAN_UP_SECONDS)
    guard.ray_folder = make_folder()
    with (
        guard,
        until_interrupted() as interrupts,
        local_ray(dashboard_port=dashboard_port, environment=environment, folder=guard.ray_folder) as cluster,
        guard.watching_ray(cluster.logs),
    ):
        interrupts.install()
        print("ready", flush=True)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The pipe's reader is about to exit.
        while True:
            time.sleep(1)
            interrupts.check()


if __name__ == "__main__":
    _run_daemon(int(sys.argv[1]))
