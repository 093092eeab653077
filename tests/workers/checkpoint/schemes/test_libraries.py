"""Folders that the quantisers' own libraries wrote, against what those libraries and transformers make of them."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import tokenizers
import torch

from support.engines.engine import complete, request, start_engine
from support.models.quantised_folders import quantised_folder
from support.servers.server import DRAFT
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.quant.tensor import QuantTensor
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources.opening import open_checkpoint

pytestmark = pytest.mark.external

# Each has the types that its quantised matrices must take.
SCHEMES = {
    "transformers:tiles": "FP8_G128 BF16",  # It leaves alone a matrix that is not whole tiles.
    "transformers:ue8m0": "FP8_G128 BF16",
    "transformers:tensor": "FP8_G128",
    "llmcompressor:FP8_DYNAMIC": "FP8_G128",
    "llmcompressor:FP8_TENSOR": "FP8_G128",
    "llmcompressor:FP8_BLOCK": "FP8_G128",
    "llmcompressor:MXFP8A16": "FP8_G32",
    "llmcompressor:W4A16": "INT4_G128",
    "llmcompressor:W4A16_G32": "INT4_G32",
    "llmcompressor:W4A16_G64": "INT4_G64",
    "llmcompressor:W4A16_CHANNEL": "INT4_G128",
    "llmcompressor:W8A8": "INT8_G128",
    "llmcompressor:W8+W4": "INT8_G32 INT4_G128",
    "llmcompressor:NVFP4A16": "NVFP4",
    "llmcompressor:MXFP4A16": "MXFP4",
    "llmcompressor:FP8+NVFP4": "FP8_G128 NVFP4",
    "ct012:group": "INT4_G128",
    "modelopt:FP8_DEFAULT": "FP8_G128",
    "modelopt:FP8_PER_CHANNEL_PER_TOKEN": "FP8_G128",
    "modelopt:FP8_2D_BLOCKWISE_WEIGHT_ONLY": "FP8_G128",
    "modelopt:NVFP4_DEFAULT": "NVFP4",
    "modelopt:MIXED": "FP8_G128 NVFP4",
    "autoawq:g128": "INT4_G128",
    "autoawq:g32": "INT4_G32",
    "gptqmodel:g128": "INT4_G128",
    "gptqmodel:desc_act": "INT4_G64",
    "gptqmodel:8bit": "INT8_G128",
    "gptqmodel:v2": "INT4_G32 INT8_G128",
}
MODELS = [
    ("qwen3", "transformers:tiles"),
    ("qwen3", "llmcompressor:W4A16"),
    ("qwen3", "llmcompressor:W8A8"),
    ("qwen3", "llmcompressor:FP8+NVFP4"),
    ("qwen3", "ct012:group"),
    ("qwen3", "modelopt:NVFP4_DEFAULT"),
    ("qwen3", "autoawq:g128"),
    ("qwen3", "gptqmodel:desc_act"),
    ("qwen3moe", "transformers:tiles"),
    ("qwen3moe", "llmcompressor:NVFP4A16"),
    ("qwen3moe", "autoawq:g32"),
    ("qwen3moe", "gptqmodel:desc_act"),
    ("qwen35", "llmcompressor:FP8+NVFP4"),
    ("qwen35", "ct012:group"),
    ("qwen3next", "transformers:tiles"),
    ("qwen3next", "llmcompressor:NVFP4A16"),
    ("gemma4moe", "modelopt:NVFP4_DEFAULT"),
    ("gemma4e", "llmcompressor:FP8_DYNAMIC"),
    ("gptoss", "transformers:tiles"),
]
LAYOUTS = {"one": dict(devices=1), "uneven": dict(devices=2, tensor_split=(2, 1))}


def weights(checkpoint, name):
    """Return a matrix in float32, with its scale applied and its columns in their own order."""
    info, stem = checkpoint.tensors[name], name.removesuffix(".weight")
    data = checkpoint.read(name, (0, info.shape[0]), (0, info.shape[1]))
    values = QuantTensor(FORMATS[info.type], torch.from_numpy(data)).dequantise().numpy()
    if f"{stem}.scale" in checkpoint.tensors:
        values = values * checkpoint.read(f"{stem}.scale", (0, 1), (0, 1)).view("<f4")
    if f"{stem}.column_order" in checkpoint.tensors:
        order = checkpoint.read(f"{stem}.column_order", (0, 1), (0, info.shape[1])).view("<i4")[0]
        values = values[:, order.argsort()]
    return values


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_weight_is_what_the_library_decodes(scheme):
    folder = quantised_folder(scheme)
    ours, theirs = open_checkpoint(folder.hf), open_checkpoint(folder.decoded)
    names = [name for name, info in theirs.tensors.items() if name.startswith("blk.") and len(info.shape) == 2]
    assert {ours.tensors[name].type for name in names} == set(SCHEMES[scheme].split())
    for layer in ("blk.0.", "blk.1."):
        found, expected = (
            {name.removeprefix(layer): weights(each, name) for name in names if name.startswith(layer)}
            for each in (ours, theirs)
        )
        for each in (found, expected):  # Activation order may permute the MLP's inner features, all in one way.
            inner = np.lexsort(each["ffn_down.weight"].astype(np.float16))
            each["ffn_down.weight"] = each["ffn_down.weight"][:, inner]
            each |= {name: each[name][inner] for name in ("ffn_gate.weight", "ffn_up.weight")}
        for name, values in expected.items():  # Only the order of NVFP4's two multiplications differs.
            np.testing.assert_allclose(found[name], values, rtol=3e-7 * ("NVFP4" in SCHEMES[scheme]), err_msg=name)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_slice_has_the_bytes_of_the_whole(scheme):
    checkpoint, rng = open_checkpoint(quantised_folder(scheme).hf), np.random.default_rng(0)
    for name, info in checkpoint.tensors.items():
        if name.startswith("blk.0.") and len(info.shape) == 2:
            form, (rows, columns) = FORMATS[info.type], info.shape
            whole = checkpoint.read(name, (0, rows), (0, columns))
            for _ in range(5):
                top, bottom = np.sort(rng.choice(rows + 1, 2, replace=False)).tolist()
                left, right = (np.sort(rng.choice(columns // form.block + 1, 2, replace=False)) * form.block).tolist()
                expected = whole[top:bottom, form.row_bytes(left) : form.row_bytes(right)]
                assert np.array_equal(checkpoint.read(name, (top, bottom), (left, right)), expected), name


def logprob_errors(folder, **options):
    """Compare the five best log-probabilities at each step, up to any step at which another token won."""
    with start_engine(folder.hf, **options) as engine:
        if len(shards := engine.plan.shards) > 1:
            assert shards[0].weight_bytes > 1.2 * shards[1].weight_bytes
        completions = complete(engine, [request(case.prompt, len(case.tokens), logprobs=5) for case in folder.cases])
    errors = []
    for case, completion in zip(folder.cases, completions, strict=True):
        for step, ours in enumerate(completion.logprobs):
            errors.append(np.abs(np.subtract(ours.top_logprobs, case.top_logprobs[step])))
            if completion.tokens[step] != case.tokens[step]:
                break
    print(f"{len(errors)} steps; median error {np.median(errors):.1e}, largest {np.max(errors):.1e}")
    return np.array(errors)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("family", "scheme"), MODELS)
def test_logprobs_match_transformers_with_float32_activations(family, scheme, layout, monkeypatch):
    monkeypatch.setenv("TANDEM_KERNELS", "reference")
    errors = logprob_errors(quantised_folder(scheme, family), **LAYOUTS[layout])
    assert len(errors) == 32 and errors.max() < 1e-3


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("family", "scheme"), MODELS)
def test_logprobs_match_transformers_on_the_cpu_kernels(family, scheme, layout):
    """These kernels round activations to 8 bits."""
    errors = logprob_errors(quantised_folder(scheme, family), **LAYOUTS[layout])
    assert len(errors) >= 8 and np.median(errors) < 0.06


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "scheme", "layout"), [(*each, "one") for each in MODELS] + [("qwen3", "gptqmodel:desc_act", "uneven")]
)
def test_logprobs_match_transformers_on_a_gpu(family, scheme, layout):
    errors = logprob_errors(quantised_folder(scheme, family), kind="cuda", **LAYOUTS[layout])
    assert len(errors) >= 8 and np.median(errors) < 0.03


@pytest.mark.parametrize(
    ("scheme", "side_file"), [("modelopt:MIXED", "hf_quant_config.json"), ("gptqmodel:v2", "quantize_config.json")]
)
def test_an_export_that_describes_itself_only_in_its_own_file(scheme, side_file, tmp_path):
    original = quantised_folder(scheme).hf
    folder = shutil.copytree(original, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    assert open_checkpoint(folder).tensors == open_checkpoint(original).tensors
    (folder / side_file).unlink()
    with pytest.raises(CheckpointError, match=r"is quantised, but config\.json has no quantization_config"):
        open_checkpoint(folder)


@pytest.mark.parametrize("scheme", ["llmcompressor:W4A16_G32", "llmcompressor:FP8+NVFP4", "autoawq:g64"])
def test_real_weights_answer_as_transformers_does(scheme, monkeypatch):
    source = Path(huggingface_hub.snapshot_download(DRAFT, allow_patterns=["*.json", "*.safetensors"]))
    folder = quantised_folder(scheme, source, "SmolLM2-135M")
    with start_engine(folder.hf) as engine:
        (completion,) = complete(engine, [request(folder.cases[0].prompt, 7)])
    text = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).decode(completion.tokens)
    assert text.startswith("The capital of France is Paris")
    monkeypatch.setenv("TANDEM_KERNELS", "reference")
    errors = logprob_errors(folder)
    assert len(errors) == sum(len(case.tokens) for case in folder.cases) and errors.max() < 1e-3
