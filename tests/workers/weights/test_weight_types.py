"""Whole models in the types of users' files."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch

from support.engines.dequantised import dequantised_model, largest_logprob_error
from support.models.tiny import quantised, tiny_model, weights_of
from support.oracles import llama_cpp
from tandem.kernels.backends.reference import ReferenceKernels
from tandem.placement.schema.plan import Slice
from tandem.workers.checkpoint.base import CheckpointError, TensorInfo
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.weights.loader import WeightLoader

each_kind = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
TOLERANCE = {"cpu": 0.3, "cuda": 0.03}  # The CPU rounds activations to 8 bits.


def nvfp4():
    return quantised(tiny_model("qwen3"), ["NVFP4"])


@each_kind
@pytest.mark.parametrize("devices", [1, 2])
def test_nvfp4_with_scales_agrees_with_transformers_on_the_dequantised_weights(kind, devices):
    path = nvfp4()
    assert {"token_embd.scale", "output.scale", "blk.0.ffn_up.input_scale"} <= set(open_checkpoint(path).tensors)
    error = largest_logprob_error(tiny_model("qwen3"), path, weights_of(path), kind=kind, devices=devices)
    assert error < TOLERANCE[kind]


def test_a_split_qwen35_with_a_scale_on_each_stacked_projection_agrees_with_transformers(monkeypatch):
    """Activations stay float32, so that the bound can be tight."""
    monkeypatch.setenv("TANDEM_KERNELS", "reference")
    model = tiny_model("qwen35", 1)
    path = quantised(model, ["NVFP4"])
    tensors = gguf.GGUFReader(path).tensors
    stacked = {f"blk.0.{name}.scale" for name in ("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha")}
    assert len({float(each.data[0]) for each in tensors if each.name in stacked} - {1}) == 4
    assert largest_logprob_error(model, path, weights_of(path), devices=2) < 1e-3


def test_nvfp4_error_on_the_cpu_kernels_is_what_8_bit_activations_cost_transformers():
    """As in llama.cpp, each 32 activations share a scale. This random model magnifies the rounding to about 0.35."""

    def round_input(module, inputs):
        blocks = inputs[0].unflatten(-1, (-1, 32))
        scale = blocks.abs().amax(-1, keepdim=True) / 127
        return ((blocks / scale).round() * scale).flatten(-2)

    def logprobs():
        texts = (torch.tensor([case.prompt + case.tokens[:7]]) for case in model.cases)
        return torch.cat([reference(text).logits[0, -8:].log_softmax(1) for text in texts])

    model = tiny_model("qwen35", 1)
    path = quantised(model, ["NVFP4"])
    reference = dequantised_model(model, weights_of(path))
    exact = logprobs().topk(5)
    for module in reference.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(round_input)
    cost = float((logprobs().gather(1, exact.indices) - exact.values).abs().max())
    assert largest_logprob_error(model, path, weights_of(path)) < 2 * cost


@pytest.mark.parametrize(
    ("name", "info", "cause"),
    [
        ("blk.0.ffn_up.scale", TensorInfo((1280,), "F32"), r"ffn_up.scale must be one F32 number, not F32 \[1280\]"),
        ("blk.0.ffn_up.scale", TensorInfo((1,), "F16"), "ffn_up.scale must be one F32 number, not F16"),
        ("blk.0.ffn_up.weight", TensorInfo((1280, 256), "Q4_K"), "ffn_up.scale cannot be applied to Q4_K"),
    ],
)
def test_a_scale_that_we_would_misread_is_refused_by_name(name, info, cause):
    checkpoint = open_checkpoint(nvfp4())
    checkpoint.tensors = {**checkpoint.tensors, name: info}
    with pytest.raises(CheckpointError, match=cause):
        describe(checkpoint)


def test_a_scale_that_is_not_a_number_is_refused_by_name(tmp_path):
    path = shutil.copy(nvfp4(), tmp_path)
    next(each for each in gguf.GGUFReader(path, "r+").tensors if each.name == "output.scale").data[0] = np.nan
    model = describe(open_checkpoint(path))
    loader = WeightLoader(model.checkpoint, {"output.weight": Slice((0, 16), (0, 256))}, ReferenceKernels())
    with pytest.raises(CheckpointError, match=r"damaged: output\.scale is nan"):
        loader.matrix(model.head)


@pytest.mark.external
@each_kind
def test_a_file_from_llama_quantize_agrees_with_transformers_on_the_dequantised_weights(kind, tmp_path):
    model, importance, path = tiny_model("qwen3"), tmp_path / "importance.gguf", tmp_path / "model.gguf"
    types = {
        "attn_q": "IQ2_XXS",
        "attn_k": "IQ2_XS",
        "attn_v": "IQ4_NL",
        "attn_output": "IQ2_S",
        "blk.0.ffn_gate": "Q2_K",
        "blk.1.ffn_gate": "MXFP4",
        "ffn_up": "IQ3_XXS",
        "ffn_down": "IQ3_S",
    }
    write_even_importance(model.gguf, importance)
    options = [f"--tensor-type {name}={each} " for name, each in types.items()]
    options += "--token-embedding-type Q3_K --output-tensor-type IQ4_XS"
    command = [llama_cpp.binary("llama-quantize"), "--imatrix", importance, *"".join(options).split()]
    subprocess.run([*command, model.gguf, path, "IQ4_XS", "2"], check=True, capture_output=True)
    tensors = gguf.GGUFReader(path).tensors
    assert {each.tensor_type.name for each in tensors} >= {*types.values(), "Q3_K", "IQ4_XS"}
    weights = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in tensors}
    assert largest_logprob_error(model, path, weights, kind=kind, devices=2) < TOLERANCE[kind]


def write_even_importance(model, path):
    """llama-quantize makes the smallest types only from an importance matrix."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for tensor in gguf.GGUFReader(model).tensors:
        if tensor.data.ndim == 2:
            writer.add_tensor(f"{tensor.name}.in_sum2", np.ones((1, tensor.data.shape[1]), np.float32))
            writer.add_tensor(f"{tensor.name}.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
