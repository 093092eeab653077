"""A changed config on a cluster whose GPUs are all in use.

Ray, Serve, the reservation, the survey and the actors are real. The two GPUs are fake: an actor that binds one
makes the driver report it full for as long as its process lives, and computes on the CPU.
"""

import os

import psutil
import pytest
import yaml

from support.machines import nvidia
from support.models.tiny import tiny_model
from support.oracles.monitoring import DEPLOY
from support.servers.server import Endpoint, free_port, living, tandem

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_a_changed_config_takes_over_the_gpus_of_the_old_one(tmp_path):
    environment = os.environ | nvidia.computing_on_the_cpu(tmp_path, ORDER="37")
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    server, dashboard_port = Endpoint(free_port()), free_port()
    config = yaml.safe_load((DEPLOY / "serve.yaml").read_text())
    config["http_options"]["port"] = server.port
    listen = f"127.0.0.1:{free_port()}"  # The new replica needs the old one's port too.

    def deploy(**args):
        model = str(tiny_model("llama").gguf)
        config["applications"][0]["args"] = dict(model=model, ubatch_size=32, listen=listen, **args)
        (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
        return tandem("deploy", tmp_path / "serve.yaml", "--dashboard-port", dashboard_port, env=environment)

    def serve(**args):
        done = deploy(**args)
        assert done.returncode == 0, done.stdout + done.stderr
        reply = server.post("/v1/completions", {"prompt": [5, 6, 7], "max_tokens": 3, "ignore_eos": True})
        assert reply["usage"]["completion_tokens"] == 3
        return server.get("/status")

    try:
        old = serve(split_mode="tensor", ctx_size=512)
        assert [tier["devices"] for tier in old["tiers"]] == [["cuda:0", "cuda:1"]]
        assert [(each["used_bytes"], each["utilisation"]) for each in old["devices"]] == [
            (8 << 30, 0.3),
            (8 << 30, 0.7),
        ]
        old_actors = [psutil.Process(actor["pid"]) for actor in old["actors"]]

        new = serve(split_mode="layer", ctx_size=1024)
        assert [tier["devices"] for tier in new["tiers"]] == [["cuda:0"], ["cuda:1"]]
        assert living(old_actors) == []

        assert "does not fit" in deploy(device_memory="64MiB").stderr
        assert serve(split_mode="tensor", ctx_size=256)["load"]["cache_tokens"] == 256
    finally:
        tandem("undeploy", "--dashboard-port", dashboard_port)
