"""`tandem deploy`: a loopback cluster that outlives the command, with a Serve config applied by `serve deploy`.

Run as a module, this is the process that keeps such a cluster alive.
"""

import os
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

from tandem.cluster import listener
from tandem.cluster.config import AppConfig, ServerConfig
from tandem.cluster.console import JournalView
from tandem.cluster.errors import ConfigError, StartFailed
from tandem.cluster.interrupts import until_interrupted
from tandem.cluster.journal import JOURNAL_VARIABLE
from tandem.cluster.local_ray import cache_folder, confine, local_ray
from tandem.cluster.server import SERVE_ENVIRONMENT
from tandem.cluster.yaml_file import read_yaml

_POLL_SECONDS = 0.5
_STOP_SECONDS = 60


def deploy(config_path: str, dashboard_port: int) -> None:
    """Returns once every application is healthy. If one cannot be, a cluster started for it is stopped again."""
    host, port = _read_config(config_path)
    confine()
    is_new = _keeper(dashboard_port) is None
    try:
        if is_new:
            listener.bind(host, port).close()
            _start_keeper(dashboard_port)
        _apply(config_path, dashboard_port)
    except BaseException:
        if is_new:
            _stop_keeper(dashboard_port)
        raise
    print(f"\nServing at {listener.url_of(host, port)}/v1")
    print(f"Ray's dashboard is at {_dashboard(dashboard_port)}. `tandem undeploy` stops everything.")


def undeploy(dashboard_port: int) -> None:
    stopped = _stop_keeper(dashboard_port)
    print("Stopped." if stopped else f"`tandem deploy` has no cluster with its dashboard on port {dashboard_port}.")


def _read_config(path: str) -> tuple[str, int]:
    """Refuses bad `args` before a cluster is started, and returns where the proxy will listen."""
    config = read_yaml(path)
    try:
        for application in config["applications"]:
            if application["import_path"].replace(":", ".") == "tandem.cluster.app.build":
                AppConfig.parse(application.get("args") or {})
        options = config.get("http_options") or {}
        address = {"model": "any", "host": options.get("host", "0.0.0.0"), "port": options.get("port", 8000)}
        proxy = ServerConfig.parse(address, "http_options.{}".format)
        return proxy.host, proxy.port
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    except (LookupError, TypeError, AttributeError):
        raise ConfigError(
            f"{path} is not a Serve config: it needs `applications`, each with an `import_path`"
        ) from None


def _apply(config_path: str, dashboard_port: int) -> None:
    address = _dashboard(dashboard_port)
    serve_command = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
    with closing(JournalView(_state(dashboard_port) / "journal")) as view:
        sent = subprocess.run(
            [*serve_command, "deploy", config_path, "--address", address], capture_output=True, text=True
        )
        if sent.returncode:
            reason = sent.stderr.rpartition("\n  File ")[2].split("\n", 2)[-1].strip()  # what follows the traceback
            raise StartFailed(f"serve deploy refused {config_path}: {reason}")

        from ray.dashboard.modules.serve.sdk import ServeSubmissionClient

        client = ServeSubmissionClient(address)
        while True:
            applications = client.get_serve_details()["applications"].values()
            view.update()
            for application in applications:
                if application["status"] == "DEPLOY_FAILED":
                    raise StartFailed(_why_failed(application))
            if all(application["status"] == "RUNNING" for application in applications):
                return
            time.sleep(_POLL_SECONDS)


def _why_failed(application: dict[str, Any]) -> str:
    messages = [application["message"], *(each["message"] for each in application["deployments"].values())]
    return "\n".join(filter(None, messages))


def _dashboard(port: int) -> str:
    return listener.url_of("127.0.0.1", port)


def _state(dashboard_port: int) -> Path:
    return cache_folder() / "clusters" / str(dashboard_port)


def _keeper_command(dashboard_port: int) -> list[str]:
    return ["-m", "tandem.cluster.deploy", str(dashboard_port)]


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
    state.mkdir(parents=True, exist_ok=True)
    (state / "journal").write_bytes(b"")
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
    environment = SERVE_ENVIRONMENT | {JOURNAL_VARIABLE: str(_state(dashboard_port) / "journal")}
    with until_interrupted() as interrupts, local_ray(dashboard_port=dashboard_port, environment=environment):
        interrupts.install()
        print("ready", flush=True)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The pipe's reader is about to exit.
        while True:
            time.sleep(1)
            interrupts.check()


if __name__ == "__main__":
    _keep_cluster(int(sys.argv[1]))
