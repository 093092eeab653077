"""Failures of Ray, of the replica and of the model's file, and redeploys that change or break a working server."""

import os
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from support.models.tiny import tiny_model
from support.servers.chaos import actor_process
from support.servers.server import Endpoint, Server, eventually, free_port, living, tandem
from tandem.cluster.local_ray import local_ray

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ASK = {"prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True}
FOREIGN = [{"Origin": "https://other.example", "Content-Type": "text/plain"}, {"Host": "other.example"}]


@pytest.fixture
def model(tmp_path):
    return Path(shutil.copy(tiny_model("llama").gguf, tmp_path / "model.gguf"))


def fine_tune(path):
    """Replace the file with one of the same size and header."""
    path.with_name("new").write_bytes(path.read_bytes()[:-64] + bytes(64))
    path.with_name("new").replace(path)


def named(processes, title):
    return next(each for each in living(processes) if title in " ".join(each.cmdline()[:1]))


def answers(endpoint):
    return endpoint.request("/v1/completions", ASK)[0] == 200


def refuses_foreign_pages(endpoint):
    url = f"{endpoint.url}/v1/completions"
    return all(httpx.post(url, json=ASK, headers=each, trust_env=False).status_code == 403 for each in FOREIGN)


def test_a_restart_never_loads_a_changed_file(model, tmp_path):
    draft = Path(shutil.copy(model, tmp_path / "draft.gguf"))
    flags = "-m", model, "-md", draft, "--device", "cpu:0", "--hang-timeout", 600
    with Server(*flags) as server, ThreadPoolExecutor() as pool:
        os.link(draft, tmp_path / "old")
        fine_tune(draft)
        actor_process(server, "draft on cpu:0").kill()
        server.wait_for(f"{draft} has changed")
        assert answers(server)
        (tmp_path / "old").replace(draft)
        server.wait_for("Drafting again")

        (shard := actor_process(server, "shard 0 on cpu:0")).suspend()
        reply = pool.submit(server.request, "/v1/completions", ASK)
        time.sleep(2)
        fine_tune(model)
        shard.kill()
        assert reply.result()[0] == 503
        assert server.process.wait(300) == 1
        assert server.output.splitlines()[-1].startswith(f"tandem serve: {model} has changed")


def test_a_frozen_replica_is_replaced_but_not_on_a_changed_file(model):
    with Server("-m", model, "--device", "cpu:0") as server:
        assert refuses_foreign_pages(server)
        logs = Path(re.search(r"logs are in (\S+)\. ", server.output)[1])
        assert logs.parents[2].name.startswith("tandem") and logs.parents[2].stat().st_mode & 0o777 == 0o700

        (replica := named(server.processes(), "ServeReplica")).suspend()
        eventually(lambda: not living([replica]), 300)
        eventually(lambda: answers(server), 500)

        fine_tune(model)
        named(server.processes(), "ServeReplica").kill()
        assert server.process.wait(500) == 1
        assert f"{model} has changed" in server.output


def test_a_frozen_replica_is_replaced_on_the_users_cluster_too(model):
    with local_ray() as cluster, Server("-m", model, "--device", "cpu:0", "--address", cluster.address) as server:
        (replica := named(psutil.Process().children(recursive=True), "ServeReplica")).suspend()
        eventually(lambda: not living([replica]), 500)
        eventually(lambda: answers(server), 500)


@pytest.mark.parametrize("victim", ["raylet", "gcs_server"])
def test_the_server_fails_when_ray_dies_and_leaves_no_key(model, tmp_path, victim):
    with Server("-m", model, "--device", "cpu:0", api_key="s3cret", env={"TMPDIR": str(tmp_path)}) as server:
        assert answers(server)
        assert not list(tmp_path.glob("tandem-*/api-key"))  # Not even SIGKILL could leave it behind.
        named(server.processes(), victim).kill()
        assert server.process.wait(90) == 1
        assert server.output.splitlines()[-1].startswith(f"tandem serve: Ray's {victim} has died")
        assert server.processes() == [] and not list(tmp_path.glob("tandem-*"))


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_ends_a_server_whose_gcs_is_frozen(model, presses):
    with Server("-m", model, "--device", "cpu:0") as server:
        logs = Path(re.search(r"logs are in (\S+)\. ", server.output)[1])
        named(server.processes(), "gcs_server").suspend()
        time.sleep(6)  # By now the command is waiting for Ray's answer to a status request.
        for _ in range(presses):
            os.killpg(server.process.pid, signal.SIGINT)
            time.sleep(0.2)
        assert server.process.wait(45) == 0
        assert server.processes() == [] and not logs.parents[2].exists()


def test_a_redeploy_is_applied_or_leaves_the_server_working(model, tmp_path):
    proxy, direct, dashboard_port = Endpoint(free_port()), Endpoint(free_port()), free_port()
    env = os.environ | {"TANDEM_CACHE": str(tmp_path / "cache"), "TANDEM_KERNELS": "reference"}

    def deploy(port=proxy.port, **changes):
        args = {"model": str(model), "device": "cpu:0", "listen": f"127.0.0.1:{direct.port}"} | changes
        application = {"import_path": "tandem.cluster.app:build", "args": args}
        config = {"http_options": {"port": port}, "applications": [application]}
        (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
        done = tandem("deploy", tmp_path / "serve.yaml", "--dashboard-port", dashboard_port, env=env)
        assert "Traceback" not in done.stderr
        return done.returncode and done.stderr

    def shard():
        return direct.get("/status")["actors"][0]["pid"]

    try:
        assert not deploy()
        assert answers(proxy) and refuses_foreign_pages(proxy) and refuses_foreign_pages(direct)
        assert {each.stat().st_mode & 0o777 for each in (tmp_path / "cache").glob("**/")} == {0o700}
        first = shard()
        daemon = psutil.Process(first).parent().parent()
        assert "modle.gguf: no such file" in deploy(model=str(tmp_path / "modle.gguf"))
        assert "http_options.port cannot change" in deploy(port=free_port())
        assert not deploy()
        assert shard() == first

        assert "being served again" in deploy(device_memory="1MiB")
        assert answers(direct)

        for key in ("first", "second"):
            (tmp_path / "key").write_text(key)
            assert not deploy(api_key_file=str(tmp_path / "key"))
            assert direct.request("/v1/models")[0] == 401
            proxy.api_key = direct.api_key = key
            assert answers(direct) and eventually(lambda: answers(proxy))

        (frozen := named(daemon.children(recursive=True), "ProxyActor")).suspend()
        eventually(lambda: not living([frozen]), 300)
        eventually(lambda: answers(proxy), 300)

        processes = [daemon, *daemon.children(recursive=True)]
        named(processes, "raylet").kill()
        eventually(lambda: not living(processes), 90)
    finally:
        tandem("undeploy", "--dashboard-port", dashboard_port, env=env)
