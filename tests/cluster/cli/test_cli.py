"""The `tandem plan` and `tandem deploy` commands, as far as they run without Ray."""

import json
import subprocess
import sys

import pytest

from support.models.tiny import tiny_model
from tandem.cluster.cli import main


@pytest.fixture(scope="module")
def model():
    return str(tiny_model("llama").gguf)


@pytest.fixture
def plan(model, capsys):
    def run(*flags):
        assert main(["plan", "-m", model, "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_plan_prints_a_table_without_importing_ray(model):
    script = "import sys; from tandem.cluster.cli import main; main(sys.argv[1:]); assert 'ray' not in sys.modules"
    command = [sys.executable, "-P", "-c", script, "plan", model, "-md", model, "--gpus", "2x16GB", "-sm", "tensor"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "tensor split over 2 devices" in table
    assert "drafter" in table


def test_flags_reach_the_plan(plan, model):
    flags = "--gpus 24GiB,16GiB -sm layer -c 1k --max-model-len 64 -np 3 -ub 32 --draft-max 5 --spec-synth-len 2.5"
    made = plan("-md", model, "-devd", "CUDA1", *flags.split())
    assert [tier["devices"] for tier in made["tiers"]] == [["cuda:0"], ["cuda:1"]]
    assert (made["ctx_size"], made["max_model_len"], made["draft"]["devices"]) == (1024, 64, ["cuda:1"])
    wanted = {"parallel": 3, "prefill_chunk": 32, "draft_max": 5, "synthetic_length": 2.5}
    assert wanted.items() <= made["limits"].items()


def test_device_picks_among_described_gpus(plan):
    (device,) = plan("--gpus", "24g,16g", "--device", "cuda:1")["devices"]
    assert device["name"] == "cuda:1"
    assert 15 * 2**30 < device["usable_bytes"] < 16 * 2**30


@pytest.mark.parametrize(
    ("flags", "parallel", "chunk"),
    [("--device cpu", 4, 256), ("--gpus 24g", 4, 2048), ("--gpus 32g", 32, 2048), ("--gpus 80g,24g", 4, 2048)],
)
def test_defaults_follow_the_devices(plan, flags, parallel, chunk):
    limits = plan(*flags.split())["limits"]
    assert (limits["parallel"], limits["prefill_chunk"]) == (parallel, chunk)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus 16g --device-memory 100MiB", "--device-memory"),
        ("--gpus 2x16", "--gpus: '16' needs a unit"),
        ("--gpus 16g --device cuda:3", "no cuda:3"),
        ("--gpus 16g -ctk f32", "for CPU workers only"),
        ("--spec-type draft-mtp", "MTP"),
        ("-md /nowhere/draft.gguf", "/nowhere/draft.gguf"),
        ("another.gguf", "two models"),
    ],
)
def test_a_refusal_is_one_message_on_standard_error(model, capsys, flags, message):
    assert main(["plan", "-m", model, *flags.split()]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.startswith("tandem plan: ")
    assert message in printed.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "serve.yaml"),
        ("model: m", "is not a Serve config"),
        ("applications: []\nhttp_options: {port: .inf}", "http_options.port"),
        ("applications: []\nhttp_options: {port: 80000}", "http_options.port"),
        ("applications:\xa0\n  - name: a", "no-break spaces"),
        ("applications: [{import_path: 'tandem.cluster.app:build', args: {model: m, split_mode: }}]", "it is empty"),
        pytest.param("[" * 2000, "serve.yaml", id="deep"),
        ("applications: [{import_path: 'tandem.cluster.app:build', args: {model: m, api_key: k}}]", "api_key_file"),
    ],
)
def test_deploy_refuses_a_bad_config_before_it_starts_ray(tmp_path, capsys, text, message):
    (tmp_path / "serve.yaml").write_text(text)
    assert main(["deploy", str(tmp_path / "serve.yaml")]) == 1
    printed = capsys.readouterr()
    assert message in printed.err
    assert printed.out == ""


def test_the_prefix_cache_is_on_unless_turned_off_or_a_recurrent_model_has_no_snapshots(plan, capsys):
    assert plan()["limits"]["reuse_prefixes"]
    assert not plan("--no-cache-prompt")["limits"]["reuse_prefixes"]
    assert main(["plan", "-m", str(tiny_model("qwen35").gguf), "--json", "-ctxcp", "0"]) == 0
    assert not json.loads(capsys.readouterr().out)["limits"]["reuse_prefixes"]
