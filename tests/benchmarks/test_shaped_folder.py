"""The benchmark folders must have the tensors of transformers' own models, and plan."""

import json
import runpy
from pathlib import Path

import pytest
import safetensors
import torch
import transformers

from support.engines.engine import plan_for

script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/shaped_folder.py"))
pytestmark = pytest.mark.slow  # Each folder's vocabulary takes seconds to write.


@pytest.mark.parametrize("model", ["qwen3.8-27b", "gemma4-26b-a4b"])
def test_its_tensors_are_those_that_transformers_makes_of_its_config(model, tmp_path):
    script["write"](model, tmp_path, layers=6, header_only=True)
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path).text_config
        reference = transformers.AutoModelForCausalLM.from_config(config)
    expected = {name: list(each.shape) for name, each in reference.state_dict().items()}
    if config.tie_word_embeddings:
        del expected["lm_head.weight"]
    found = {}
    for name, part in json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].items():
        if not name.startswith("mtp."):
            with safetensors.safe_open(tmp_path / part, "numpy") as file:
                found[name.replace("language_model.", "")] = file.get_slice(name).get_shape()
    assert found == expected


@pytest.mark.parametrize("quant", script["SCHEMES"])
def test_qwen_plans_with_its_mtp_block_in_the_bytes_of_its_files(quant, tmp_path):
    size = script["write"]("qwen3.8-27b", tmp_path, quant, header_only=True)
    plan = plan_for(tmp_path, kind="cuda", memory=80 << 30, mtp=True)
    assert plan.shards[0].weight_bytes == pytest.approx(size, rel=0.02)


def test_gemma_plans_with_its_drafter(tmp_path):
    script["write"]("gemma4-26b-a4b", tmp_path / "target", header_only=True)
    assert script["write"]("gemma4-26b-a4b-eagle3", tmp_path / "draft", header_only=True) == pytest.approx(1.86e9, 0.01)
    assert plan_for(tmp_path / "target", tmp_path / "draft", kind="cuda", memory=64 << 30).spec_type == "draft-eagle3"
