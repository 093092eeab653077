"""The checks that `tandem deploy` makes before it starts or changes anything."""

import os
import shutil

import pytest
import yaml

from support.models.tiny import tiny_model
from support.oracles.monitoring import DEPLOY
from support.servers.server import free_port
from tandem.cluster.app import parse_args
from tandem.cluster.cli import deploy, main
from tandem.cluster.cli.serve_config import checked_args, read_serve_config, refuse_fixed_changes
from tandem.cluster.config import ServerConfig
from tandem.cluster.errors import ConfigError
from tandem.cluster.server import serve

VARIABLES = ["TANDEM_API_KEY", "LLAMA_API_KEY", "VLLM_API_KEY", "LLAMA_ARG_API_KEY_FILE"]


def config_with(top=(), application=(), **args):
    ours = {"import_path": "tandem.cluster.app:build", "args": {"model": "/no/model.gguf", **args}}
    return {"http_options": {"port": free_port()}, "applications": [ours | dict(application)], **dict(top)}


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
        return str(tmp_path / "serve.yaml")

    return save


@pytest.fixture
def refusal(saved, capsys, monkeypatch):
    monkeypatch.setattr(deploy, "_start_daemon", lambda port: pytest.fail("a cluster was started"))

    def run(config):
        assert main(["deploy", saved(config), "--dashboard-port", str(free_port())]) == 1
        return capsys.readouterr().err

    return run


def deployment(**options):
    return {"deployments": [{"name": "Tandem", **options}]}


@pytest.mark.parametrize(
    ("top", "application", "message"),
    [
        (
            {"http-options": {"host": "127.0.0.1"}},
            {},
            "http-options: Serve has no such key. Did you mean http_options?",
        ),
        ({"api_key_file": "key"}, {}, "api_key_file: Serve has no such key; Tandem's settings belong inside args"),
        ({"http_options": {"hots": "127.0.0.1"}}, {}, "http_options.hots"),
        ({"grpc_options": {"prot": 1}}, {}, "grpc_options.prot"),
        ({"logging_config": {"access_log": False}}, {}, "logging_config.access_log"),
        ({}, {"api_key_file": "key"}, "applications[0].api_key_file"),
        ({}, {"runtime_env": {"api_key_file": "key"}}, "applications[0].runtime_env.api_key_file"),
        ({}, {"runtime_env": {"config": {"eager": True}}}, "runtime_env.config.eager"),
        ({}, {"autoscaling_policy": {"function": "a:b"}}, "autoscaling_policy.function"),
        ({}, {"port": 8001}, "port"),
        ({}, {"deployments": [{"name": "tandem"}]}, "none is named 'tandem'"),
        ({}, deployment(replicas=2), "applications[0].deployments[0].replicas"),
        ({}, deployment(ray_actor_options={"num_cpu": 0}), "ray_actor_options.num_cpu"),
        ({}, deployment(autoscaling_config={"max": 2}), "autoscaling_config.max"),
    ],
)
def test_an_unknown_key_is_refused_by_name_at_every_level(refusal, top, application, message):
    assert message in refusal(config_with(top, application))


def test_serves_own_options_and_other_applications_pass_unchanged(saved):
    tuned = deployment(
        autoscaling_config={"min_replicas": 1, "max_replicas": 2},
        ray_actor_options={"num_cpus": 0, "resources": {"node:10.0.0.1": 0.001}},
        user_config={"anything": 1},
    )
    top = {"proxy_location": "HeadOnly", "grpc_options": {"port": 9000}, "logging_config": {"encoding": "JSON"}}
    config = config_with(top, tuned | {"runtime_env": {"env_vars": {"A": "b"}}})
    config["http_options"] |= {"host": "0.0.0.0", "request_timeout_s": 60}
    config["applications"].append({"name": "b", "route_prefix": "/b", "import_path": "b:app", "args": {"c": 1}})
    assert read_serve_config(saved(config)) == config


@pytest.mark.parametrize("name", ["serve", "qwen3.8-27b-dflash2", "gemma-4-eagle3", "deepseek-v4-flash"])
def test_the_shipped_configs_pass_unchanged(name):
    path = DEPLOY / f"{name}.yaml"
    assert read_serve_config(str(path)) == yaml.safe_load(path.read_text())


@pytest.mark.parametrize(
    ("common", "args"),
    [
        ("x-common: &args {model: m}", "*args"),
        ("defaults:\n  args: &args\n    model: m\nx-unused: &other 1", "{<<: *args}"),
        ("model: &name m", "{model: *name}"),
    ],
)
def test_a_top_level_key_may_hold_a_yaml_anchor_and_other_unknown_keys_are_still_refused(tmp_path, common, args):
    text = f"{common}\napplications: [{{import_path: 'tandem.cluster.app:build', args: {args}}}]\n"
    (path := tmp_path / "serve.yaml").write_text(text)
    config = read_serve_config(str(path))
    assert (config.keys(), config["applications"][0]["args"]) == ({"applications", "http_options"}, {"model": "m"})
    path.write_text(f"api_key_file: key\n{text}")
    with pytest.raises(ConfigError, match="api_key_file: Serve has no such key"):
        read_serve_config(str(path))


def test_the_proxy_is_on_loopback_unless_the_config_names_a_host(saved):
    assert read_serve_config(saved({"applications": []}))["http_options"] == {"host": "127.0.0.1", "port": 8000}


@pytest.mark.parametrize("name", VARIABLES)
def test_a_key_in_the_environment_is_refused_by_name(refusal, monkeypatch, name):
    runtime_env = {"runtime_env": {"env_vars": {name: "s3cret"}}}
    printed = [refusal(config_with({}, each)) for each in (runtime_env, deployment(ray_actor_options=runtime_env))]
    monkeypatch.setenv(name, "s3cret")
    for each in [*printed, refusal(config_with())]:
        assert f"{name} is set" in each and "s3cret" not in each


@pytest.mark.parametrize("name", VARIABLES)
def test_pythons_serve_refuses_a_key_that_it_would_not_use(monkeypatch, name):
    monkeypatch.setenv(name, "s3cret")
    with pytest.raises(ConfigError, match=f"{name} is set"):
        serve(ServerConfig(model="/no/model.gguf", port=free_port()))


def test_a_blank_key_file_is_refused(refusal):
    assert "api_key_file: it is empty" in refusal(config_with(api_key_file=None))


@pytest.mark.parametrize("setting", ["model", "model_draft", "api_key_file", "chat_template_file"])
def test_a_misspelt_file_is_refused_first(refusal, setting):
    args = {"model": str(tiny_model("llama").gguf), setting: "/no/misspelt.gguf"}
    assert "/no/misspelt.gguf" in refusal(config_with(**args))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"http_options": {"host": "127.0.0.1", "port": 8001}}, "http_options.port"),
        ({"http_options": {"host": "0.0.0.0", "port": 8000}}, "http_options.host"),
        ({"proxy_location": "Disabled"}, "proxy_location"),
    ],
)
def test_a_change_that_a_running_serve_would_ignore_is_refused(change, name):
    running = {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1", "port": 8000}}
    refuse_fixed_changes(running | {"applications": []}, running)
    with pytest.raises(ConfigError, match=f"^{name} cannot change"):
        refuse_fixed_changes(running | {"applications": []} | change, running)


def test_args_change_when_a_file_does_and_name_it_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_model("llama").gguf, "m.gguf")
    (tmp_path / "key").write_text("first")
    given = {"model": "m.gguf", "api-key-file": "key", "max_num_seqs": 2, "listen": "[::1]:9", "temp": 0.5}
    first = checked_args({"args": given})
    assert parse_args(first) == parse_args(given | {"model": tmp_path / "m.gguf", "api-key-file": tmp_path / "key"})
    assert checked_args({"args": given}) == first
    (tmp_path / "key").write_text("second")
    second = checked_args({"args": given})
    os.replace(shutil.copy("m.gguf", "new"), "m.gguf")
    assert first != second != checked_args({"args": given})
