"""Models in Ollama's store: their names, and what becomes of each layer."""

import re
import shlex

import pytest

from support.engines.engine import plan_for
from support.models.gguf_files import with_keys
from support.models.tiny import tiny_model
from support.oracles import ollama
from support.servers.api import serving
from tandem.cluster.api.generation.fields import GenerationFields
from tandem.cluster.api.protocols.conversation import _render
from tandem.cluster.cli.serve_config import checked_args
from tandem.cluster.config import ServerConfig
from tandem.cluster.errors import ConfigError
from tandem.cluster.flags.parser import parse_command_line
from tandem.cluster.planning.generation_config import request_defaults
from tandem.cluster.planning.models import Models
from tandem.cluster.text.chat.chat_format import Conversation
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources import ollama_store
from tandem.workers.sources.locate import locate, locate_models
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.sources.stamps import stamps_of

LIBRARY = "registry.ollama.ai/library"
OPENING = dict(system="Be brief.", messages=[dict(role="user", content="hi"), dict(role="assistant", content="yo")])
CHATS = [
    [dict(role="user", content="so")],
    [dict(role="user", content="so"), dict(role="assistant", content="no"), dict(role="user", content="go")],
]


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3", 2).gguf


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(ollama_store, "_SERVICE_STORES", (str(tmp_path / "service"),))
    monkeypatch.chdir(tmp_path)
    return tmp_path / ".ollama/models"


@pytest.fixture
def pull(store, model):
    def write(name=f"{LIBRARY}/tiny/latest", model=model, **layers):
        return ollama.write_model(store, name, model, **layers)

    return write


def settings(line):
    return ServerConfig.parse(parse_command_line(shlex.split(line)).settings)


def defaults(line):
    return request_defaults(config := settings(line), Models(config).target.checkpoint)


def prompts(name, chats):
    with serving(plan_for(locate(name)), defaults=defaults(name)) as api:
        return [_render(api.service.model, Conversation(messages=chat), "messages")[0] for chat in chats]


def test_a_name_is_found_as_ollama_run_takes_it(pull, model):
    manifests = {
        ("tiny", "Tiny:Latest", "library/tiny", " registry.ollama.ai/library/tiny:latest\n"): f"{LIBRARY}/tiny/latest",
        ("qwen3.5:9b-q4_K_M", "qwen3.5:9b-q4_k_m"): f"{LIBRARY}/qwen3.5/9b-q4_K_M",
        ("me/mine:v1",): "registry.ollama.ai/me/mine/v1",
        ("hf.co/Org/Repo-GGUF:Q8_0",): "hf.co/Org/Repo-GGUF/Q8_0",
        ("host:5000/a/b",): "host:5000/a/b/latest",
    }
    for names, place in manifests.items():
        manifest = pull(place)
        assert {locate(name) for name in names} == {manifest}
    checkpoint = open_checkpoint(locate("tiny"))
    assert checkpoint.path == locate("tiny")
    assert checkpoint.tensors == open_checkpoint(checkpoint.metadata["ollama.blob"]).tensors
    assert checkpoint.tensors == open_checkpoint(model).tensors


def test_a_path_comes_first_then_the_users_store_then_the_services(pull, model, tmp_path, monkeypatch):
    service, chosen = (
        ollama.write_model(tmp_path / each, f"{LIBRARY}/tiny/latest", model) for each in ("service", "[a]")
    )
    assert locate("tiny") == service
    assert pull() == locate("tiny")
    monkeypatch.setenv("OLLAMA_MODELS", ' "~/[a]"')
    assert locate("tiny") == chosen
    (tmp_path / "tiny").touch()
    assert locate("tiny") == tmp_path / "tiny"


def test_a_name_that_is_missing_lists_the_nearest(pull):
    with pytest.raises(CheckpointError, match=r"no Ollama model can be read in .*\.ollama/models.*OLLAMA_MODELS"):
        locate("qwen3:8b")
    pull(f"{LIBRARY}/qwen3/4b"), pull(f"{LIBRARY}/other/latest")
    for name in ("qwen3:8b", "qwen3", "qwem3:4b"):
        with pytest.raises(CheckpointError, match=r"no such model; it has qwen3:4b$"):
            locate(name)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        (dict(adapter="x"), "LoRA adapter"),
        (dict(tensor="x"), "MLX runner"),
        (dict(novel="x"), "layer 'application/vnd.ollama.image.novel' is not supported"),
        (dict(config={"remote_host": "https://cloud.example"}), "cloud model"),
        (dict(params="{"), "is damaged: in sha256-"),
        (dict(params={"stop": "x"}), "stop is not a list"),
        (dict(params={"typical_p": 1.5}), "ollama.params.typical_p: "),
        (dict(params={"top_p": 2}), "ollama.params.top_p: "),
        (dict(messages=[{"role": "robot"}]), "is damaged"),
    ],
    ids=str,
)
def test_a_layer_that_cannot_be_applied_is_refused_by_name(layers, cause, pull):
    manifest = pull(**layers)
    with pytest.raises((CheckpointError, ConfigError), match=f"{re.escape(str(manifest))}.*{cause}"):
        defaults("tiny")


def test_a_missing_blob_and_a_digest_that_leaves_the_store_are_refused(pull, store):
    manifest = pull(system="x")
    min((store / "blobs").iterdir(), key=lambda each: each.stat().st_size).unlink()
    with pytest.raises(CheckpointError, match=r"its blob .* is missing"):
        open_checkpoint(manifest)
    manifest.write_text(manifest.read_text().replace("sha256:", "../"))
    with pytest.raises(CheckpointError, match="is not a SHA-256 digest"):
        open_checkpoint(manifest)


def test_parameters_override_the_blob_and_ollamas_defaults_and_flags_override_them(pull, model, tmp_path):
    own = {"general.sampling.temp": 0.3, "general.sampling.min_p": 0.25}
    params = dict(temperature=0.6, presence_penalty=1.5, num_predict=-2, stop=["END", "<|im_start|>"], typical_p=1)
    pull(model=with_keys(model, tmp_path / "m.gguf", own), params=params)
    fields = GenerationFields().with_defaults(given := defaults("tiny"))
    sampling = fields.sampling(0, given["sampling_style"])
    assert (sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p) == (0.6, 0.25, 40, 0.9)
    assert (sampling.presence_penalty, sampling.count_window, sampling.temperature_last) == (1.5, 64, True)
    assert (fields.max_tokens, fields.stop_strings()) == (-1, ("END", "<|im_start|>"))
    tokenizer = Models(settings("tiny")).load_text()[0]
    assert set(tokenizer.encode("<|im_start|>", add_special=False)) < tokenizer.stop_tokens
    assert defaults("tiny --temp 0")["temperature"] == 0
    assert defaults("tiny --generation-config none").keys() == {"prefill_assistant", "sampling_style"}


def test_the_system_prompt_and_messages_open_every_chat(pull):
    pull(**OPENING)
    turns = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\nyo<|im_end|>\n<|im_start|>user\nso<|im_end|>\n"
    expected = [
        f"<|im_start|>system\n{each}<|im_end|>\n{turns}<|im_start|>assistant\n" for each in ("Be brief.", "No.")
    ]
    assert prompts("tiny", [CHATS[0], [dict(role="system", content="No."), *CHATS[0]]]) == expected


@pytest.mark.parametrize(
    ("layers", "flags", "warning"),
    [
        (dict(params={"num_ctx": 8, "mirostat": 1, "top_k": 1}), "", "no effect here: num_ctx, mirostat$"),
        (dict(template="{{ .Prompt }}"), "", "Go template is not run"),
        (dict(template="{{ .Prompt }}"), "--chat-template chatml", None),
        (dict(template="{{ .Prompt }}", config={"renderer": "qwen3.5"}, license="MIT"), "", None),
        (dict(projector="x"), "--no-mmproj", None),
    ],
    ids=str,
)
def test_a_layer_without_effect_is_named_in_a_warning(layers, flags, warning, pull, caplog):
    pull(**layers)
    Models(settings(f"tiny {flags}"))
    assert [bool(re.search(warning, each)) for each in caplog.messages] == [True] * bool(warning)


def test_spec_type_finds_the_draft_layer(pull):
    manifest = pull(draft="a drafter")
    assert locate_models("tiny", None, "draft-dflash")[1].read_text() == "a drafter"
    assert locate_models("tiny", None, None) == (manifest, None)
    pull()
    with pytest.raises(CheckpointError, match="needs --model-draft, because tiny comes with no drafter"):
        Models(settings("tiny --spec-type draft-dflash"))


def test_a_deployment_pins_the_manifest_and_notices_a_new_pull(pull):
    manifest = pull()
    args, stamps = checked_args({"args": {"model": "tiny"}}), stamps_of([manifest])
    assert (args["model"], args["alias"], len(stamps)) == (str(manifest), "tiny", 2)
    pull(system="New.")
    assert checked_args({"args": {"model": "tiny"}})["revision"] != args["revision"]


@pytest.mark.external
def test_a_store_that_ollama_writes_gives_ollamas_prompts(tmp_path, model, monkeypatch):
    turns = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
    modelfile = [f"FROM {model}", f'TEMPLATE """{turns}"""', f"SYSTEM {OPENING['system']}"]
    modelfile += [f"MESSAGE {each['role']} {each['content']}" for each in OPENING["messages"]]
    modelfile += ["PARAMETER temperature 0.6", "PARAMETER top_k 20", "PARAMETER stop END", "PARAMETER num_ctx 256"]
    chats = [{"model": "me/tiny:v1", "messages": chat} for chat in CHATS]
    store, expected = ollama.create(tmp_path, {"me/tiny:v1": "\n".join(modelfile) + "\n"}, chats)
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    assert prompts("me/tiny:v1", CHATS) == expected
    assert defaults("me/tiny:v1").items() >= dict(temperature=0.6, top_k=20).items()
    assert defaults("me/tiny:v1")["stop"] == ["END"]
