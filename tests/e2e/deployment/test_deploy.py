"""The shipped Serve config on a long-lived cluster. The tests run in order, and the last stops it."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

from support.models.tiny import tiny_model
from support.oracles import monitoring
from support.servers.server import TARGET, Endpoint, Server, eventually, free_port, living, tandem

SHIPPED = Path(__file__).parents[3] / "deploy" / "serve.yaml"
EVERY_TOKEN = {"ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, endpoint, dashboard_port = tmp_path_factory.mktemp("deploy"), Endpoint(free_port()), free_port()

    def deploy(**args):
        config = yaml.safe_load(SHIPPED.read_text())
        config["http_options"]["port"] = endpoint.port
        config["applications"][0]["args"] |= args
        (folder / "serve.yaml").write_text(yaml.safe_dump(config))
        return tandem("deploy", folder / "serve.yaml", "--dashboard-port", dashboard_port)

    def serve(command):
        script = "from ray.serve.scripts import cli; cli()"
        arguments = [sys.executable, "-c", script, command, "--address", f"http://127.0.0.1:{dashboard_port}"]
        return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout

    (folder / "key").write_text("the-key-in-the-file\r\n", encoding="utf-8-sig")
    endpoint.api_key = "the-key-in-the-file"
    try:
        done = deploy(ctx_size="1k", ubatch_size=64, api_key_file=str(folder / "key"))
        assert done.returncode == 0, done.stdout + done.stderr
        raylet = psutil.Process(endpoint.get("/status")["actors"][0]["pid"]).parent()
        yield SimpleNamespace(endpoint=endpoint, port=dashboard_port, deploy=deploy, serve=serve, raylet=raylet)
    finally:
        tandem("undeploy", "--dashboard-port", dashboard_port)


def test_the_openai_client_gets_a_drafted_answer_through_the_proxy(cluster):
    chunks = list(
        cluster.endpoint.client().chat.completions.create(
            model=TARGET,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=20,
            stream=True,
        )
    )
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    status = cluster.endpoint.get("/status")
    assert status["acceptance"]["draft_n_accepted"] > 0
    assert [actor["role"] for actor in status["actors"]] == ["shard", "shard", "draft"]


def test_the_key_is_required_and_rays_api_does_not_show_it(cluster):
    assert Endpoint(cluster.endpoint.port).request("/v1/models")[0] == 401
    shown = cluster.serve("config")
    assert "api_key_file" in shown
    assert cluster.endpoint.api_key not in shown


def test_rays_dashboard_shows_the_application_and_each_actor_by_role_and_device(cluster):
    dashboard = Endpoint(cluster.port, Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text().strip())
    assert dashboard.get("/api/serve/applications/")["applications"]["tandem"]["status"] == "RUNNING"
    listed = dashboard.get("/api/v0/actors?detail=1")["data"]["result"]["result"]
    alive = {actor["name"]: actor for actor in listed if actor["state"] == "ALIVE"}
    draft_device = cluster.endpoint.get("/plan")["draft"]["devices"][0]
    names = ["shard 0 on cpu:0", "shard 1 on cpu:1", f"draft on {draft_device}"]
    pids = [actor["pid"] for actor in cluster.endpoint.get("/status")["actors"]]
    assert [alive[name]["pid"] for name in names] == pids

    shard = alive[names[0]]
    # On a fixed port, another cluster could hide these logs.
    assert "--listen-port=0" in " ".join(cluster.raylet.cmdline())
    assert "ShardActor" in dashboard.text(f"/api/v0/logs/file?actor_id={shard['actor_id']}&suffix=out&lines=100")
    details = f"/logical/actors/{shard['actor_id']}"
    assert eventually(lambda: dashboard.get(details)["data"]["detail"].get("processStats"))["memoryInfo"]["rss"] > 0


def test_every_metric_and_label_that_grafana_queries_is_served(cluster):
    served = monitoring.samples(cluster.endpoint.text("/metrics"))
    labels = {name: {"instance", *dict(pairs)} for name, pairs in served}
    for query, legend in monitoring.grafana_queries():
        metrics, used = monitoring.names_in(query)
        assert metrics and metrics <= labels.keys(), query
        assert used | set(re.findall(r"{{(\w+)}}", legend)) <= set().union(*map(labels.get, metrics)), query
    for device in ("cpu:0", "cpu:1"):
        assert served["tandem_device_used_bytes", (("device", device),)] > 100 << 20
        assert 0 <= served["tandem_device_utilisation_ratio", (("device", device),)] <= 1
    manual = (SHIPPED.parents[1] / "docs/guide/monitoring.md").read_text()
    undocumented = {name for name in labels if re.sub("_(bucket|count|sum|created)$", "", name) not in manual}
    assert undocumented == set()


@pytest.mark.slow
def test_a_refused_plan_is_explained_and_the_previous_config_is_served_again(cluster):
    done = cluster.deploy(device_memory="600MiB")
    assert done.returncode == 1
    assert "--device-memory" in done.stderr and "being served again" in done.stderr
    assert "Traceback" not in done.stderr
    assert eventually(cluster.endpoint.healthy)
    assert cluster.endpoint.get("/status")["load"]["cache_tokens"] == 1024


@pytest.mark.slow
def test_serve_joins_the_cluster_and_removes_only_its_own_application(cluster, tmp_path):
    address = next(word for word in cluster.raylet.cmdline() if word.startswith("--gcs-address=")).partition("=")[2]
    (tmp_path / "chat.jinja").write_text("{{ opening }}{{ messages[0].content }}")
    pasted = ["./llama-server", "-m", tiny_model("llama").gguf, "-ngl", 0, "-fa", "on", "--jinja", "-n", 3, "--temp", 0]
    pasted += ["--chat-template-file", "chat.jinja", "--chat-template-kwargs", '{"opening": "one two "}']
    with Server(*pasted, "--address", address, cwd=tmp_path) as server:
        assert server.output.count("Note: ") == 1
        chat = server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "3"}], **EVERY_TOKEN})
        prompt = server.post("/tokenize", {"content": "one two 3"})["tokens"]
        plain = server.post("/v1/completions", {"prompt": prompt, "temperature": 0, **EVERY_TOKEN})
        assert chat["usage"]["completion_tokens"] == 3
        assert chat["choices"][0]["token_ids"] == plain["choices"][0]["token_ids"]
        shard = psutil.Process(server.get("/status")["actors"][0]["pid"])
        assert shard.parent() == cluster.raylet
        assert server.terminate() == 0
    assert living([shard]) == []
    assert list(yaml.safe_load(cluster.serve("status"))["applications"]) == ["tandem"]


def test_undeploy_leaves_no_process(cluster):
    daemon = cluster.raylet.parent()
    processes = [daemon, *daemon.children(recursive=True)]
    assert tandem("undeploy", "--dashboard-port", cluster.port).stdout == "Stopped.\n"
    assert living(processes) == []
