"""gpt-oss: files from llama.cpp's converter and folders from transformers, through real engines."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.draft_models.drafters import tiny_drafter
from support.engines.drafting import BY_CHANCE, assert_proposals_are_the_references
from support.engines.engine import complete, plan_for, request, start_engine
from support.engines.loading import listed_bytes, load_rank
from support.engines.matching import assert_matches_transformers, emulated_logprob_error
from support.engines.memory import tensors_in
from support.kernels.emulator import EmulatedKernels
from support.models.gguf_files import with_keys
from support.models.tiny import tiny_model
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.quant.tensor import QuantTensor
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint

# The first has a window of 24. The second has a window of 70, and MXFP4 experts in its GGUF and its `release` folder.
PLAIN, MXFP4 = 0, 3

slow = pytest.mark.slow
each_kind = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def values(checkpoint, name, rows=None, columns=None):
    info = checkpoint.tensors[name]
    data = checkpoint.read(name, rows or (0, int(np.prod(info.shape[:-1]))), columns or (0, info.shape[-1]))
    return QuantTensor(FORMATS[info.type], torch.from_numpy(data)).dequantise()


def with_config(source, folder, changes):
    shutil.copytree(source, folder)
    config = json.loads((source / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: each for key, each in config.items() if each is not None}))
    return folder


@each_kind
@pytest.mark.parametrize(
    ("variant", "file", "layout"),
    [
        (MXFP4, "hf", dict(devices=2, limits=dict(prefill_chunk=280))),
        pytest.param(PLAIN, "gguf", dict(devices=1, limits=dict(prefill_chunk=50)), marks=slow),
        pytest.param(PLAIN, "gguf", dict(devices=3), marks=slow),
        pytest.param(PLAIN, "gguf", dict(devices=3, split_mode="layer"), marks=slow),
        pytest.param(PLAIN, "gguf", dict(devices=4, split_mode="auto", tensor_parallel_size=2), marks=slow),
        pytest.param(MXFP4, "hf", dict(devices=7), marks=slow),  # This is more ranks than heads or experts.
    ],
    ids=str,
)
def test_it_matches_transformers(variant, file, layout, kind):
    model = tiny_model("gptoss", variant)
    assert_matches_transformers(model, getattr(model, file), kind, **layout)


@pytest.mark.gpu
def test_the_release_matches_transformers_on_a_gpu():
    """The CPU kernels round MXFP4's inputs to 8 bits, and a GPU does not."""
    model = tiny_model("gptoss", MXFP4)
    assert_matches_transformers(model, model.hf.with_name("release"), "cuda", devices=2)


@slow
def test_the_gpu_kernels_match_transformers_on_mxfp4_in_the_emulator():
    assert emulated_logprob_error(tiny_model("gptoss", MXFP4)) < 0.05


def test_the_release_and_its_gguf_hold_the_weights_that_transformers_decodes():
    model = tiny_model("gptoss", MXFP4)
    decoded, converted, release = map(open_checkpoint, (model.hf, model.gguf, model.hf.with_name("release")))
    assert release.tensors == converted.tensors and release.tensors["blk.0.ffn_up_exps.weight"].type == "MXFP4"
    for name in converted.tensors:
        assert values(release, name).equal(values(converted, name)), name
        assert values(decoded, name).equal(values(converted, name)), name
    for name in ("blk.1.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight"):  # These rows span three experts or more.
        for folder in (decoded, release):
            assert values(folder, name, (91, 450), (32, 64)).equal(values(converted, name)[91:450, 32:64])


def test_a_folder_with_matrices_for_each_expert_as_quantisers_write_holds_the_same_weights(tmp_path):
    model = tiny_model("gptoss", MXFP4)
    tensors, folder = load_file(model.hf / "model.safetensors"), with_config(model.hf, tmp_path / "hf", {})
    for name in [name for name in tensors if ".experts." in name]:
        (at, _, own), fused = name.rpartition("."), tensors.pop(name)
        parts = {"gate": fused[..., ::2], "up": fused[..., 1::2]} if "gate_up" in own else {"down": fused}
        kind = "bias" if own.endswith("bias") else "weight"
        for part, stack in parts.items():
            tensors |= {f"{at}.{i}.{part}_proj.{kind}": each.t().contiguous() for i, each in enumerate(stack)}
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    ours, converted = open_checkpoint(folder), open_checkpoint(model.gguf)
    assert describe(ours).layers and all(values(ours, name).equal(values(converted, name)) for name in ours.tensors)


@slow
def test_experts_in_host_ram_change_no_bit():
    model, results = tiny_model("gptoss", MXFP4), []
    for options in ({}, dict(cpu_moe_layers=range(4), moe_cache_mib=0)):
        with start_engine(model.hf.with_name("release"), **options) as engine:
            assert bool(engine.plan.host_expert_layers) == bool(options)
            results += complete(engine, [request(model.cases[2].prompt, 20, logprobs=2)])
    assert (results[0].tokens, results[0].logprobs) == (results[1].tokens, results[1].logprobs)


def test_the_published_spellings_give_transformers_rope_and_windows(tmp_path):
    """The first GGUF files have no key for YaRN's rounding, and the release's config.json has older keys."""
    model = tiny_model("gptoss", PLAIN)
    rope = json.loads((model.hf / "config.json").read_text())["rope_parameters"]
    older = dict(rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope, swiglu_alpha=None)
    folder = with_config(model.hf, tmp_path / "hf", older | dict(experts_per_token=3, initial_context_length=1280))
    file = with_keys(model.gguf, tmp_path / "model.gguf", {"gpt-oss.rope.scaling.yarn_truncate": None})
    expected = describe(open_checkpoint(model.gguf)).layers[0][0].rope
    for path in (folder, file):
        layers = describe(open_checkpoint(path)).layers
        assert [attention.mask.window for attention, _ in layers] == [24, 0, 24, 0]
        assert layers[0][0].rope.inv_freq.equal(expected.inv_freq) and layers[0][0].rope.scale == expected.scale


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(swiglu_limit=10.0), "swiglu_limit 10.0 is not supported"),
        (dict(layer_types=["linear_attention"] * 4), "the layer type 'linear_attention'"),
        (dict(quantization_config=None), "is quantised, but config.json has no quantization_config"),
        (dict(intermediate_size=96), r"ffn_gate_exps.weight has shape \[5, 288, 96\]"),
    ],
)
def test_a_folder_we_would_misread_is_refused_by_name(changes, cause, tmp_path):
    release = tiny_model("gptoss", MXFP4).hf.with_name("release")
    with pytest.raises(CheckpointError, match=cause):
        describe(open_checkpoint(with_config(release, tmp_path / "release", changes)))


@slow
@each_kind
def test_eagle3_proposes_what_its_authors_code_does(kind):
    target = tiny_model("gptoss", PLAIN)
    drafter = tiny_drafter("eagle3", target, 1)
    with start_engine(target.gguf, drafter.gguf, kind=kind, limits=BY_CHANCE, devices=2) as engine:
        assert_proposals_are_the_references(engine, drafter, target, [target.cases[2].prompt], kind)


@slow
@each_kind
def test_a_drafter_changes_no_bit_of_the_release(kind):
    model, results = tiny_model("gptoss", MXFP4), []
    for ngram in (False, True):  # The penalty makes the text repeat itself, which gives the drafter something to find.
        with start_engine(model.hf.with_name("release"), ngram=ngram, kind=kind, devices=2) as engine:
            results += complete(engine, [request(model.cases[2].prompt, 150, logprobs=0, frequency_penalty=-0.3)])
    plain, drafted = results
    assert drafted.drafted > drafted.accepted > 0
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)


@slow
def test_the_plan_counts_what_each_gpu_rank_loads():
    path = tiny_model("gptoss", MXFP4).gguf
    plan, architecture = plan_for(path, devices=3, kind="cuda"), describe(open_checkpoint(path))
    for shard in plan.shards:
        model = load_rank(architecture, plan, shard, EmulatedKernels())
        held = tensors_in(model, {id(architecture.layers[0][0].rope.inv_freq)})
        weights = [each for each in held if each.ndim < 4 and each.dtype in (torch.uint8, torch.float32)]
        assert sum(each.nbytes for each in weights) == shard.weight_bytes
        assert listed_bytes(model.kv_cache) == shard.cache_bytes
