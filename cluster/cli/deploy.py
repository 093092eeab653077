"""`tandem deploy`: a loopback cluster that outlives the command, with a Serve config applied to it.

Run as a module, this is the process that keeps such a cluster alive.
"""

import os
import subprocess
import sys
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import psutil

from tandem.cluster.config.key_variables import OTHERS, OWN
from tandem.cluster.errors import ConfigError, StartFailed
from tandem.cluster.local_ray import cache_folder, confine, local_ray, make_folder
from tandem.cluster.process import listener
from tandem.cluster.process.console import JournalView
from tandem.cluster.process.event_log import JOURNAL_VARIABLE, journal_in
from tandem.cluster.process.interrupts import until_interrupted
from tandem.cluster.process.shutdown_guard import Guard
from tandem.cluster.server import SERVE_ENVIRONMENT
from tandem.kernels.runtime.folders import keep_private

_POLL_SECONDS = 0.5
_STOP_SECONDS = 60
_CLEAN_UP_SECONDS = 10


def deploy(config_path: str, dashboard_port: int) -> None:
    """Returns once every application is healthy. If one cannot be, whatever ran before runs again."""
    confine()
    from tandem.cluster.cli.preflight import checked_args  # These import Ray.
    from tandem.cluster.cli.serve_config import read_serve_config, refuse_fixed_changes, tandem_applications

    config = read_serve_config(config_path)
    host, port = config["http_options"]["host"], config["http_options"]["port"]
    is_new = _keeper(dashboard_port) is None
    if is_new:
        listener.bind(host, port).close()
    running = {} if is_new else _ask_serve(dashboard_port, "get_serve_details")
    refuse_fixed_changes(config, running)
    for application in tandem_applications(config):
        application["args"] = checked_args(application)
        for name in (OWN, *OTHERS):
            if os.environ.pop(name, None):  # Ray's processes must not inherit it.
                print(f"Note: {name} is not used, because the config gives api_key_file.", file=sys.stderr)
    try:
        if is_new:
            _start_keeper(dashboard_port)
        _apply_or_restore(config, running.get("applications", {}), dashboard_port)
    except BaseException:
        if is_new:
            _stop_keeper(dashboard_port)
        raise
    print(f"\nServing at {listener.url_of(host, port)}/v1")
    print(f"Ray's dashboard is at {_dashboard(dashboard_port)}. `tandem undeploy` stops everything.")


def undeploy(dashboard_port: int) -> None:
    stopped = _stop_keeper(dashboard_port)
    print("Stopped." if stopped else f"`tandem deploy` has no cluster with its dashboard on port {dashboard_port}.")


def _apply_or_restore(config: Mapping[str, Any], before: Mapping[str, Any], dashboard_port: int) -> None:
    """A plan can be refused only after the old replica has given up its GPUs."""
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
    """Waits for the `awaited` applications, which by default are all."""
    journals = {journal_in(_state(dashboard_port), each.get("args", {})) for each in config["applications"]}
    with ExitStack() as stack:
        views = [stack.enter_context(closing(JournalView(journal))) for journal in journals]
        _ask_serve(dashboard_port, "deploy_applications", config)
        while True:
            found = _ask_serve(dashboard_port, "get_serve_details")["applications"]
            applications = [each for name, each in found.items() if awaited is None or name in awaited]
            for view in views:
                view.update()
            for application in applications:
                if application["status"] == "DEPLOY_FAILED":
                    raise StartFailed(_why_failed(application))
            if all(application["status"] == "RUNNING" for application in applications):
                return
            time.sleep(_POLL_SECONDS)


def _ask_serve(dashboard_port: int, method: str, *arguments: object) -> Any:
    """Calls the client that `serve deploy` uses."""
    from ray.dashboard.modules.serve.sdk import ServeSubmissionClient

    try:
        return getattr(ServeSubmissionClient(_dashboard(dashboard_port)), method)(*arguments)
    except RuntimeError as error:
        raise StartFailed(f"Serve refused the request: {error}") from None
    except OSError as error:
        raise StartFailed(f"Ray does not answer: {error} See {_state(dashboard_port) / 'log'}") from None


def _why_failed(application: dict[str, Any]) -> str:
    messages = [application["message"], *(each["message"] for each in application["deployments"].values())]
    return "\n".join(filter(None, messages))


def _dashboard(port: int) -> str:
    return listener.url_of("127.0.0.1", port)


def _state(dashboard_port: int) -> Path:
    return cache_folder() / "clusters" / str(dashboard_port)


def _keeper_command(dashboard_port: int) -> list[str]:
    return ["-m", "tandem.cluster.cli.deploy", str(dashboard_port)]


def _keeper(dashboard_port: int) -> psutil.Process | None:
    with suppress(OSError, ValueError, psutil.Error):
        process = psutil.Process(int((_state(dashboard_port) / "pid").read_text()))
        if process.cmdline()[1:] == _keeper_command(dashboard_port):  # The pid may since have gone to another.
            return process
    return None


def _start_keeper(dashboard_port: int) -> None:
    listener.bind("127.0.0.1", dashboard_port).close()
    print("Starting Ray.", flush=True)
    state = _state(dashboard_port)
    keep_private(state)
    for journal in state.glob("journal*"):
        journal.unlink()
    with (state / "log").open("wb") as log:
        keeper = subprocess.Popen(
            [sys.executable, *_keeper_command(dashboard_port)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    (state / "pid").write_text(str(keeper.pid))
    assert keeper.stdout
    if b"ready\n" not in keeper.stdout:
        raise StartFailed(f"Ray did not start; see {state / 'log'}")


def _stop_keeper(dashboard_port: int) -> bool:
    keeper = _keeper(dashboard_port)
    if keeper:
        keeper.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        while _keeper(dashboard_port):
            if time.monotonic() > deadline:
                keeper.kill()
            time.sleep(0.05)
    return keeper is not None


def _keep_cluster(dashboard_port: int) -> None:
    environment = SERVE_ENVIRONMENT | {JOURNAL_VARIABLE: str(_state(dashboard_port))}
    guard = Guard("tandem deploy", _CLEAN_UP_SECONDS)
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
    _keep_cluster(int(sys.argv[1]))
