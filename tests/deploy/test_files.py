"""Checks every file in deploy/ without running it. tests/e2e runs those that can be run."""

import json
import os
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from support.oracles.monitoring import DEPLOY, grafana_queries, names_in
from tandem.cluster.app import build
from tandem.cluster.config import AppConfig, ServerConfig
from tandem.cluster.flags.parser import parse_command_line
from tandem.cluster.planning.gpu_specs import budgets_without_ray, parse_gpus
from tandem.cluster.planning.models import Models
from tandem.cluster.server import SERVE_ENVIRONMENT

ROOT = DEPLOY.parent
SERVE_CONFIGS = ["serve.yaml", "qwen3.8-27b-dflash2.yaml", "gemma-4-eagle3.yaml", "deepseek-v4-flash.yaml"]
OTHERS = ["Dockerfile", "rayservice.yaml", "prometheus.yaml", "grafana.json"]


def load(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def checked(config):
    """Validate a config with Serve's schema and with our builder."""
    (application,) = ServeDeploySchema.model_validate(config).applications
    assert application.import_path == f"{build.__module__}:{build.__name__}"
    build(application.args)
    return AppConfig.parse(application.args)


def instructions(kind):
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    return [line.partition(" ")[2] for line in lines if line.startswith(f"{kind} ")]


def test_no_file_is_left_out_of_the_tests_or_the_manual():
    names = sorted(path.name for path in DEPLOY.iterdir())
    assert names == sorted([*SERVE_CONFIGS, *OTHERS])
    manual = (ROOT / "docs/guide/deployment.md").read_text()
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("name", SERVE_CONFIGS)
def test_a_serve_config_builds_and_stays_on_loopback(name):
    config = load(name)
    listen = checked(config).listen
    assert config["http_options"]["host"] == "127.0.0.1"
    assert listen is None or (listen[0] == "127.0.0.1" and listen[1] != config["http_options"]["port"])


@pytest.mark.parametrize(
    ("name", "target", "drafter", "gpus"),
    [("qwen3.8-27b-dflash2", "qwen3.8-27b", "dflash2", [16, 16]), ("gemma-4-eagle3", "gemma4-26b-a4b", "eagle3", [24])],
)
def test_a_config_fits_its_gpus_with_files_of_the_real_shapes(tmp_path, name, target, drafter, gpus):
    write = runpy.run_path(str(ROOT / "benchmarks/shaped_gguf.py"))["write"]
    files = {"model": tmp_path / "target.gguf", "model_draft": tmp_path / "draft.gguf"}
    write(target, files["model"], header_only=True)
    write(f"{target}-{drafter}", files["model_draft"], header_only=True)
    config = AppConfig.parse(load(f"{name}.yaml")["applications"][0]["args"] | files)
    plan = Models(config).plan(budgets_without_ray(config, parse_gpus(",".join(f"{size}GiB" for size in gpus))))
    assert (plan.spec_type, [len(tier.devices) for tier in plan.tiers]) == (f"draft-{drafter}", [len(gpus)])
    assert plan.max_model_len >= 32768


def test_the_image_gets_all_that_the_wheel_needs_and_runs_our_command():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    copied = {}
    for *sources, target in map(shlex.split, instructions("COPY")):
        copied |= {source: Path(target, source) if target.endswith("/") else Path(target) for source in sources}
    needed = ["pyproject.toml", "LICENSE", project["project"]["readme"]]
    needed += project["tool"]["setuptools"]["package-dir"].values()
    assert copied == {name: Path("/src", name) for name in needed}
    assert all((ROOT / name).exists() for name in copied)
    assert [each for each in project["project"]["dependencies"] if f'"{each}"' in "".join(instructions("RUN"))]

    (entry,), (command,) = (map(json.loads, instructions(kind)) for kind in ("ENTRYPOINT", "CMD"))
    assert (entry, command[0]) == (list(project["project"]["scripts"]), "serve")
    config = ServerConfig.parse(parse_command_line(command[1:]).settings)
    assert (config.host, [str(config.port)]) == ("0.0.0.0", instructions("EXPOSE"))


def test_the_rayservice_agrees_with_its_serve_config_and_the_image():
    spec = load("rayservice.yaml")["spec"]
    serve = yaml.safe_load(spec["serveConfigV2"])
    pod = spec["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]
    (container,) = pod["containers"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert "secret" in mounts[str(Path(checked(serve).api_key_file).parent)]
    assert mounts["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert {"name": "serve", "containerPort": serve["http_options"]["port"]} in container["ports"]
    assert {each["name"]: each["value"] for each in container["env"]} == SERVE_ENVIRONMENT
    assert [str(pod["securityContext"]["fsGroup"])] == instructions("USER")
    assert spec["upgradeStrategy"] == {"type": "None"}


@pytest.mark.external
def test_the_rayservice_fits_kuberays_definition():
    import jsonschema

    if not (source := os.environ.get("KUBERAY_SOURCE")):
        pytest.skip("set KUBERAY_SOURCE to a checkout of KubeRay")

    def closed(schema):
        """Kubernetes drops a field that it does not know, where JSON Schema would allow it."""
        if isinstance(schema, dict):
            schema = {key: closed(value) for key, value in schema.items()}
            if "properties" in schema and schema.get("type") == "object":
                schema.setdefault("additionalProperties", False)
        return schema

    definition = yaml.safe_load(Path(source, "ray-operator/config/crd/bases/ray.io_rayservices.yaml").read_text())
    (version,) = (each for each in definition["spec"]["versions"] if each["name"] == "v1")
    jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"])).validate(load("rayservice.yaml"))


def test_prometheus_scrapes_the_port_of_the_serve_configs():
    (job,) = load("prometheus.yaml")["scrape_configs"]
    addresses = {"{host}:{port}".format(**load(name)["http_options"]) for name in SERVE_CONFIGS}
    assert job["static_configs"] == [{"targets": list(addresses)}]


def test_grafanas_queries_parse_and_its_panels_do_not_overlap():
    assert all(names_in(query)[0] for query, _ in grafana_queries())
    places = [panel["gridPos"] for panel in json.loads((DEPLOY / "grafana.json").read_text())["panels"]]
    cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
    assert len(set(cells)) == len(cells)
    assert max(x for x, _ in cells) < 24
