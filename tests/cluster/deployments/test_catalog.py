"""The models of --models-dir and --models-preset, and their settings."""

import codecs
import json
import os

import pytest

from support.models.tiny import tiny_model
from support.models.vision import vision_model
from tandem.cluster.cli import main
from tandem.cluster.config import AppConfig, ServerConfig
from tandem.cluster.deployments.catalog import read_catalog, replica_settings
from tandem.cluster.errors import ConfigError
from tandem.cluster.flags.parser import flag_of, parse_command_line
from tandem.cluster.planning.models import Models
from tandem.workers.checkpoint.base import CheckpointError

PRESET = """version = 1

; Shared by all.
[*]
c = 8192
n-gpu-layers = 99
jinja = true
enforce-eager = true

[small]
ctx-size = 4096;a comment
enforce-eager = false
LLAMA_ARG_CACHE_RAM = 0
samplers = top_k;temperature ; in this order
chat-template-kwargs = {"style": "a;b #c"} # JSON
model-draft = ./drafts/d.gguf
alias = s, tiny
load-on-startup = true
stop-timeout = 3

[ Größer 27B ]  # a name as people type it
  m = "my models/big.gguf"
  temp=0.6
  no-mmap

[org/repo-GGUF:Q4_K_M]
"""


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    """The command runs in one folder, and the catalog is read in another."""
    for name in ("models/small.gguf", "drafts/d.gguf", "my models/big.gguf"):
        touch(tmp_path / name)

    def read(preset=None, *flags):
        monkeypatch.chdir(tmp_path)
        if preset is not None:
            (tmp_path / "models.ini").write_bytes(preset.encode() if isinstance(preset, str) else preset)
        line = parse_command_line([*flags, "--models-dir", "models", *["--models-preset", "models.ini"] * bool(preset)])
        config = replica_settings(ServerConfig.parse(line.settings, flag_of))
        monkeypatch.chdir("/")
        return {entry.name: entry for entry in read_catalog(config)}

    return read


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def test_a_folder_lists_models_and_not_their_companions(catalog, tmp_path):
    folder = tmp_path / "models"
    for (
        name
    ) in """Upper.GGUF v1.5.gguf .hidden.gguf ._small.gguf notes.txt mmproj-F16.gguf mtp-small.gguf part.gguf.part
        split-00001-of-00002.gguf split-00002-of-00002.gguf own/any-Q4_0.gguf own/dflash-any.gguf own/imatrix.gguf
        own/mmproj-F16.gguf
        quants/q-Q4_0.gguf quants/q-Q8_0.gguf hf/config.json hf/model.safetensors empty/README.md""".split():  # noqa: SIM905
        touch(folder / name)
    touch(folder / os.fsdecode(b"latin\xe9.gguf"))
    (folder / "link.gguf").symlink_to(tmp_path / "drafts/d.gguf")
    found = catalog()
    assert {name: os.path.relpath(entry.config.model, folder) for name, entry in found.items()} == {
        "Upper": "Upper.GGUF",
        "hf": "hf",
        "link": "link.gguf",
        "own": "own/any-Q4_0.gguf",
        "q-Q4_0": "quants/q-Q4_0.gguf",
        "q-Q8_0": "quants/q-Q8_0.gguf",
        "small": "small.gguf",
        "split": "split-00001-of-00002.gguf",
        "v1.5": "v1.5.gguf",
    }
    assert {name for name, entry in found.items() if entry.config.model_draft} == {"own"}
    assert {entry.config.mmproj for entry in found.values()} == {None, str(folder / "own/mmproj-F16.gguf")}
    plain = catalog("[own]\nspec-type = ngram\nno-mmproj = true")["own"].config
    assert (plain.model_draft, plain.mmproj) == (None, None)


@pytest.mark.parametrize(
    "saved",
    [
        PRESET.encode(),
        codecs.BOM_UTF8 + PRESET.replace("\n", "\r\n").encode(),
        PRESET.replace("\n", " \t\r\n").encode("utf-16"),
        PRESET.replace(" = ", "\t=\N{NO-BREAK SPACE}").replace("\n", "\r").rstrip().encode(),
    ],
    ids=["clean", "Notepad", "PowerShell", "pasted"],
)
def test_a_presets_file_gives_each_model_its_settings(catalog, tmp_path, saved):
    big, repository, small = catalog(saved).values()
    assert (big.name, big.config.model) == ("Größer 27B", str(tmp_path / "my models/big.gguf"))
    assert (big.config.ctx_size, big.config.temp, big.config.enforce_eager) == (8192, 0.6, True)
    assert (big.load_on_startup, big.note) == (False, "Ignored, with no effect here: --jinja, --no-mmap.")
    assert (repository.config.model, repository.config.model_name) == ("org/repo-GGUF:Q4_K_M",) * 2
    config = small.config
    assert (config.ctx_size, config.enforce_eager, config.cache_ram, config.drain_timeout) == (4096, False, 0, 3)
    assert (config.model_name, small.aliases, small.load_on_startup) == ("small", ["s", "tiny"], True)
    assert (config.model_draft, config.chat_template_kwargs) == (str(tmp_path / "drafts/d.gguf"), {"style": "a;b #c"})
    assert config.samplers == ServerConfig.parse({"model": "m", "samplers": "top_k;temperature"}).samplers


def test_the_command_line_overrides_the_file_but_its_defaults_do_not(catalog):
    preset = (
        "[small.gguf]\nc = 1024\nnp = 2\nrepeat-penalty = 1.1\nno-prefill-assistant = true\nreasoning = off\nport = 1"
    )
    flags = (
        "-c",
        "512",
        "--repetition-penalty",
        "1.2",
        "--chat-template-kwargs",
        '{"a": 1}',
        "--sleep-idle-seconds",
        "9",
    )
    (entry,) = catalog(preset, "llama-server", *flags).values()
    config = entry.config
    assert (config.ctx_size, config.parallel, config.repeat_penalty, config.repetition_penalty) == (512, 2, None, 1.2)
    assert (config.prefill_assistant, config.sampling_style, config.sleep_idle_seconds) == (False, "llama.cpp", 9)
    assert config.chat_template_kwargs == {"enable_thinking": False, "a": 1}
    assert "--port" in entry.note


@pytest.mark.parametrize(
    ("shared", "own", "expected"),
    [
        ("cmoe = true", "cpu-moe = false", {"cpu_moe": False}),
        ("embeddings = true", "embedding = false", {"embeddings": False}),
        ("no-mmproj = true", "no-mmproj = false", {"no_mmproj": False}),
        ("no-mmproj = true", "mmproj = a.gguf", {"no_mmproj": True}),
        ("ot = a=CPU", "override-tensor = b=CPU", {"override_tensor": ("b=CPU",)}),
        ("repeat-penalty = 1.1", "repetition-penalty = 1.2", {"repeat_penalty": None, "repetition_penalty": 1.2}),
        ("chat-template = chatml", "chat-template-file = /t", {"chat_template": None, "chat_template_file": "/t"}),
    ],
)
def test_a_section_overrides_a_shared_key_of_another_spelling(catalog, shared, own, expected):
    config = catalog(f"[*]\n{shared}\n[small]\n{own}")["small"].config
    assert {name: getattr(config, name) for name in expected} == expected


def test_an_mmproj_that_no_setting_names_is_left_out_if_it_cannot_be_used(catalog, tmp_path, caplog):
    qwen, gemma = vision_model("qwen35"), vision_model("gemma4")
    for name, mmproj in (("own", qwen.mmproj), ("other", gemma.mmproj)):
        (folder := tmp_path / "models" / name).mkdir()
        (folder / "model.gguf").symlink_to(qwen.gguf)
        (folder / "mmproj.gguf").symlink_to(mmproj)
    found = catalog("[named]\nm = models/other/model.gguf\nmmproj = models/other/mmproj.gguf")
    assert not Models(found["own"].config).vision.required
    assert Models(found["other"].config).vision is None
    assert "Only text is served" in caplog.text
    with pytest.raises(CheckpointError):
        Models(found["named"].config)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("m = x.gguf\nlora = a.gguf", "adapters are not supported"),
        ("m = x.gguf\nctx-sise = 1", "did you mean --ctx-size"),
        ("m = x.gguf\nc = many", "--ctx-size"),
        ("m = x.gguf\nload-on-startup = soon", "true or false"),
        ("c = 1", "has no `model`"),
    ],
)
def test_a_fault_in_a_section_refuses_only_its_model(catalog, keys, cause):
    found = catalog(f"[bad]\n{keys}")
    assert (found["bad"].config, found["small"].error) == (None, None)
    assert cause in found["bad"].error


@pytest.mark.parametrize(
    ("preset", "cause"),
    [
        ("[small]\nkey: secret", "line 2"),
        ("[small]\napi-key = secret", "API key"),
        ("LLAMA_API_KEY = secret", "API key"),
        ("[*]\nlora = a.gguf", "adapters"),
        ("[other]\nm = x\nalias = small", "names both"),
    ],
)
def test_a_fault_of_the_whole_file_is_refused(catalog, preset, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        catalog(preset)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "model: it is required"),
        ({"model": ""}, "model: it is empty"),
        ({"models-dir": "d", "model": "m"}, "cannot be given with --models-dir"),
        ({"models_dir": "d", "replicas": 2}, "--replicas"),
        ({"model": "m", "sleep_idle_seconds": 0}, "above 0"),
        ({"models_dir": "/no/such/folder"}, "cannot read /no/such/folder"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        read_catalog(AppConfig.parse(settings))


def test_plan_shows_each_model_and_names_those_that_it_refuses(tmp_path, capsys):
    (tmp_path / "models.ini").write_text(
        f"[good]\nm = {tiny_model('qwen3', 2).gguf}\nc = 128\n[bad]\nm = /no/such.gguf"
    )
    assert main(["plan", "--models-preset", str(tmp_path / "models.ini"), "--gpus", "8GiB", "--json"]) == 1
    printed = capsys.readouterr()
    assert {name: plan["ctx_size"] for name, plan in json.loads(printed.out).items()} == {"good": 128}
    assert "bad: /no/such.gguf: no such file" in printed.err
