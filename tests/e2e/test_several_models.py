"""Several models behind one port, on real Ray with CPU workers."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from support.machines import nvidia
from support.models.tiny import tiny_model
from support.oracles.monitoring import DEPLOY, samples
from support.servers.server import Endpoint, Server, eventually, free_port, living, tandem

PROMPT = {"prompt": [5, 6, 7], "max_tokens": 24, "temperature": 0, "ignore_eos": True}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "models").mkdir()
    shutil.copy(tiny_model("qwen3", 2).gguf, folder / "a.gguf")
    shutil.copy(tiny_model("llama", 2).gguf, folder / "b.gguf")
    return folder


def ask(server, model):
    answer = server.post("/v1/completions", PROMPT | {"model": model})
    assert answer["usage"]["completion_tokens"] == PROMPT["max_tokens"]
    return answer["model"], answer["choices"][0]["text"]


def states(server):
    return {card["id"]: card["status"]["value"] for card in server.get("/v1/models")["data"]}


def actors(server, model=""):
    return [psutil.Process(each["pid"]) for each in server.get(f"/status?model={model}")["actors"]]


def test_two_clients_share_room_for_one_model_and_a_broken_model_fails_alone(folder):
    (folder / "cut.gguf").write_bytes((folder / "a.gguf").read_bytes()[:-4096])
    # A CPU worker counts 512 MiB for its process.
    with Server("--models-dir", folder, "--device", "cpu:0", "--device-memory", "800MiB", "-c", 256) as server:
        assert server.healthy()
        with ThreadPoolExecutor(2) as pool:
            a, b = pool.map(lambda model: {ask(server, model) for _ in range(2)}, "ab")
        assert [name for name, _ in (*a, *b)] == ["a", "b"]  # Each model said the same after a swap.
        assert a.pop()[1] != b.pop()[1]
        before = states(server)
        assert sorted(before.values()) == ["loaded", "unloaded", "unloaded"]

        status, text = server.request("/v1/completions", PROMPT | {"model": "cut"})
        assert (status, "cut could not be loaded" in text) == (500, True)
        assert server.request("/v1/completions", PROMPT | {"model": str(folder / "a.gguf")})[0] == 404
        assert states(server) == before

        loaded = actors(server)
        server.post("/models/unload", {"model": server.get("/status")["model"]})
        assert loaded
        assert living(loaded) == []
        assert server.terminate() == 0
        eventually(lambda: not server.processes())


@pytest.mark.slow
def test_models_that_fit_stay_loaded_and_one_that_crashes_restarts_alone(folder, tmp_path):
    preset = (
        "[*]\nc = 256\n[a]\nalias = first\nload-on-startup = true\n[drafted]\nm = models/a.gguf\nmd = models/a.gguf\n"
    )
    (tmp_path / "models.ini").write_text(preset)
    with Server("--models-dir", "models", "--models-preset", "models.ini", "-dev", "cpu:0", cwd=tmp_path) as server:
        assert states(server) == {"a": "loaded", "b": "unloaded", "drafted": "unloaded"}
        first = [ask(server, model) for model in ("first", "b", "drafted")]
        assert first[0] == ("a", first[2][1])
        kept = actors(server, "a")
        os.kill(actors(server, "b")[0].pid, signal.SIGKILL)
        assert [ask(server, model) for model in ("first", "b", "drafted")] == first
        assert actors(server, "a") == kept
        served = samples(server.text("/metrics"))
        for name in ("a", "b", "drafted"):
            assert served["tandem_model_loads_total", (("model", name), ("result", "ok"))] == 1
            assert served["tandem_generated_tokens_total", (("model", name),)] == 2 * PROMPT["max_tokens"]

        # A model that is unloaded takes its file as it is at the next load, although its spare actor has died.
        server.post("/models/unload", {"model": "b"})
        shutil.copy(folder / "a.gguf", folder / "b.gguf")
        busy = [*actors(server, "a"), *actors(server, "drafted")]

        def spares():
            return [each for each in server.processes() if "ShardActor" in each.cmdline()[0] and each not in busy]

        eventually(spares)[0].kill()
        assert ask(server, "b") == ("b", first[0][1])


@pytest.mark.slow
def test_one_model_sleeps_and_wakes_under_any_name(folder):
    with Server("-m", folder / "a.gguf", "-dev", "cpu:0", "-c", 256, "--sleep-idle-seconds", 3) as server:
        first, awake = ask(server, "anything"), actors(server)
        eventually(lambda: states(server) == {"a.gguf": "sleeping"})
        assert living(awake) == []
        assert server.healthy()
        assert server.post("/tokenize", {"content": "ba"})["tokens"]
        assert samples(server.text("/metrics"))["tandem_ready", ()] == 1
        assert states(server) == {"a.gguf": "sleeping"}
        assert ask(server, "other") == first
        assert server.get("/status")["tokens"]["generated"] == 2 * PROMPT["max_tokens"]


@pytest.mark.slow
def test_only_the_model_on_the_wanted_gpu_leaves(folder, tmp_path):
    """The GPUs are simulated, and have 3 and 7 GiB free. One that a model has used has none until that model leaves."""
    preset = "[*]\nc = 256\nub = 32\n[a]\ndev = CUDA0\n[b]\ndev = CUDA1\n[c]\ndev = CUDA1\nm = models/a.gguf\n"
    (tmp_path / "models.ini").write_text(preset)
    environment = nvidia.computing_on_the_cpu(tmp_path, ORDER="37", CUDA_VISIBLE_DEVICES="0,1")
    flags = "--models-dir", folder, "--models-preset", tmp_path / "models.ini"
    with Server(*flags, env=environment) as server:
        a, _ = ask(server, "a"), ask(server, "b")
        assert ask(server, "c") == ("c", a[1])
        assert states(server) == {"a": "loaded", "b": "unloaded", "c": "loaded"}
        assert [each["uuid"][:5] for name in "ac" for each in server.get(f"/plan?model={name}")["devices"]] == [
            "GPU-3",
            "GPU-7",
        ]


@pytest.mark.slow
def test_a_serve_config_serves_several_models_through_the_proxy_and_logs_them(folder, tmp_path):
    (tmp_path / "models.ini").write_text("[own]\nmodel = models/b.gguf\nsleep-idle-seconds = 2\n")
    server, dashboard = Endpoint(free_port()), ("--dashboard-port", free_port())
    config = yaml.safe_load((DEPLOY / "serve.yaml").read_text())
    config["http_options"]["port"] = server.port
    files = dict(models_dir="models", models_preset="models.ini", log_file="requests.log")
    config["applications"][0]["args"] = files | dict(models_max=1, device="cpu:0", ctx_size=256)
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    try:
        done = tandem("deploy", "serve.yaml", *dashboard, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        assert ask(server, "b")[1] == ask(server, "own")[1]
        eventually(lambda: states(server) == {"a": "unloaded", "b": "unloaded", "own": "sleeping"})
        assert server.request("/v1/completions", PROMPT | {"model": "c"})[0] == 404
        eventually(lambda: "model=c status=404" in (tmp_path / "requests.log").read_text())
        assert "model=own status=200 prompt_tokens=3" in (tmp_path / "requests.log").read_text()
    finally:
        tandem("undeploy", *dashboard)
