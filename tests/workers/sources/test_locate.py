"""Finding models, with the real hub client against a small hub on loopback."""

import os
import re
from pathlib import Path

import pytest

from support.machines.hub import COMMIT, Hub
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources.locate import locate

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
CONFIG = dict.fromkeys(SIZES, 8) | {"model_type": "llama", "max_position_embeddings": 8}
PARTS = [f"Q8_0/M-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
QUANTS = ["M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-Q4_K.gguf", "M-BF16.gguf", "mmproj-F16.gguf", *PARTS]
INDEXED = {
    "config.json": CONFIG,
    "model.safetensors.index.json": {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}},
    **dict.fromkeys(["model-1.safetensors", "model-2.safetensors", "tokenizer.json"]),
}
REPOSITORIES = {
    "org/quants": dict.fromkeys(QUANTS),
    "org/sole": dict.fromkeys(["m.q5_k_m.gguf", "mmproj-m.gguf", "m.imatrix.gguf"]),
    "org/large": {"m.gguf": bytes(35 << 20)},
    "org/plain": INDEXED | dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx"]),
    "org/hqq": {"config.json": CONFIG | {"quantization_config": {"quant_method": "hqq"}}, "model.safetensors": None},
    "org/pickled": {"config.json": CONFIG, "pytorch_model.bin": None},
    "org/gated": dict.fromkeys(["m.gguf"]),
}

CLIENT = """
import sys
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources.locate import locate
for name in sys.argv[1:]:
    try:
        print(locate(name))
    except CheckpointError as error:
        print(repr(str(error)))
"""


class Locator(Hub):
    def locate(self, *names, **settings):
        return [line.rpartition(COMMIT)[2] for line in self.run(CLIENT, *names, **settings)]


@pytest.fixture
def hub(tmp_path):
    server = Locator(tmp_path, REPOSITORIES)
    yield server
    server.stop()


def test_a_path_is_found_as_typed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my models").mkdir()
    (model := tmp_path / "my models/qwen:8b.gguf").touch()
    for name in ("~/my models/qwen:8b.gguf", "my models/qwen:8b.gguf", f" {model}\n"):
        assert locate(name) == model
    assert locate("my models/") == model.parent


def test_a_mistyped_path_is_no_such_file(hub):
    os.mkdir(hub.home / "models")
    Path(hub.home / "models/qwen3-8b.gguf").touch()
    errors = hub.locate("models/qwen3-8B.gguf", "models/llama", "modles/a.gguf", "./a/b", "~/a", "a/b/c", "qwen")
    assert all("no such file" in error and "Hugging Face" not in error for error in errors) and len(errors) == 7
    assert "Did you mean qwen3-8b.gguf?" in errors[0]
    with pytest.raises(CheckpointError, match="empty"):
        locate(" ")


def test_a_quant_picks_its_files_and_no_others(hub):
    found = hub.locate("org/quants", "org/quants:q8_0", "hf.co/org/quants:Q4_K", "org/quants:ud-q4_k_m", "org/sole")
    expected = ["M-Q4_K_M.gguf", *PARTS, "M-Q4_K.gguf", "M-UD-Q4_K_M.gguf", "m.q5_k_m.gguf"]
    assert hub.downloads == expected
    assert found == [f"/{name}" for name in expected if name != PARTS[1]]
    assert all(Path(name).name in hub.progress for name in expected)


def test_a_safetensors_repository_gives_only_what_is_needed(hub):
    assert hub.locate("org/plain") == [""]
    assert sorted(hub.downloads) == sorted(INDEXED)


def test_refusals_name_the_cause_and_download_no_weights(hub):
    causes = {
        "org/quants:F16": "has no F16 file; it has M-BF16.gguf",
        "org/plain:Q4_K_M": "has no GGUF files",
        "org/hqq": "quant_method 'hqq' is not supported",
        "org/pickled": "only pickled weights",
        "org/gated": "is gated",
        "org/absent": "no such file or folder, and Hugging Face has no repository org/absent",
    }
    for cause, error in zip(causes.values(), hub.locate(*causes), strict=True):
        assert cause in error
    assert hub.downloads == ["config.json"]


def test_the_cache_serves_when_the_hub_is_gone(hub):
    names = ["org/quants:Q8_0", "org/plain"]
    online = hub.locate(*names)
    hub.stop()
    for settings in ({}, {"HF_HUB_OFFLINE": "1"}):
        *offline, error = hub.locate(*names, "org/quants:BF16", **settings)
        assert offline == online
        assert "no whole copy of org/quants:BF16, and Hugging Face cannot be reached" in error


def test_a_download_shows_its_progress_without_a_terminal(hub):
    hub.locate("org/large")
    first, *others = hub.progress.splitlines()
    assert first == "Downloading org/large/m.gguf"
    percents = [int(re.fullmatch(r"  (\d+)% of 36.7MB, [\d.]+.B/s", line)[1]) for line in others]
    assert len(percents) >= 3 and percents == sorted(set(percents))
    hub.locate("org/large")
    assert hub.progress == ""
