"""`quant_method: fp8` against transformers' own quantiser and decoder, which need no other library."""

import json
import types

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from support.engines.engine import complete, request, start_engine
from support.models.tiny import tiny_model
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.quant.tensor import QuantTensor
from tandem.workers.checkpoint.safetensors_model import _read_header
from tandem.workers.checkpoint.schemes.folding import fold_quantised

CONFIG = transformers.FineGrainedFP8Config()
QUANTISER = types.SimpleNamespace(quantization_config=CONFIG)


def decoded(codes, scales):
    return Fp8Dequantize(QUANTISER)._dequantize_one(codes, scales, torch.float32)


def folded(folder, tensors):
    save_file(tensors, folder / "model.safetensors")
    config = {"quantization_config": json.loads(CONFIG.to_json_string())}
    ((name, tensor),) = fold_quantised(folder, config, _read_header(folder / "model.safetensors")).items()
    data = tensor.read((0, tensor.rows), (0, tensor.columns // tensor.block))
    values = QuantTensor(FORMATS[tensor.info.type], torch.from_numpy(data)).dequantise()
    return name, tensor.info.type, values.view(tensor.info.shape)


def test_a_split_model_matches_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_KERNELS", "reference")
    model = tiny_model("qwen3")
    tensors, reference = (
        load_file(model.hf / "model.safetensors"),
        transformers.Qwen3ForCausalLM.from_pretrained(model.hf),
    )
    for name, weight in reference.requires_grad_(False).named_parameters():
        if name.endswith("_proj.weight"):
            tensors |= (made := Fp8Quantize(QUANTISER).convert({name: weight}))
            weight.copy_(decoded(*made.values()))
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((model.hf / "config.json").read_text()) | {"quantization_config": CONFIG.to_dict()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    prompt = model.cases[1].prompt
    with start_engine(tmp_path, devices=2, tensor_split=(3, 1)) as engine:
        (completion,) = complete(engine, [request(prompt, 3, logprobs=5)])
    expected = reference(torch.tensor([prompt + completion.tokens[:-1]])).logits[0, -3:].log_softmax(1).topk(5).values
    assert np.abs(expected.numpy() - [each.top_logprobs for each in completion.logprobs]).max() < 1e-3


def test_experts_in_one_tensor(tmp_path):
    weight = torch.randn(3, 256, 384, generator=torch.Generator().manual_seed(0))
    made = Fp8Quantize(QUANTISER).convert({"experts.down_proj": weight})
    name, kind, values = folded(tmp_path, made)
    assert (name, kind) == ("experts.down_proj.weight", "FP8_G128") and values.equal(decoded(*made.values()))


@pytest.mark.parametrize(
    ("kind", "dtype", "grid"), [("MXFP4", torch.int8, (256, 24)), ("FP8_G128", torch.float8_e4m3fn, (2, 3))]
)
def test_deepseek_v4s_experts_and_matrices(tmp_path, kind, dtype, grid):
    rng = torch.Generator().manual_seed(0)
    codes = torch.randint(256, (256, 384), generator=rng, dtype=torch.uint8)
    codes = (codes if kind == "MXFP4" else codes & 0xFE).view(dtype)
    scales = torch.randint(115, 130, grid, generator=rng, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    name, found, values = folded(tmp_path, {"w1.weight": codes, "w1.scale": scales})
    assert (name, found) == ("w1.weight", kind) and values.equal(decoded(codes, scales))
