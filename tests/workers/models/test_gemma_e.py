"""Gemma 4 E2B and E4B, which have per-layer embeddings and layers that read other layers' KV caches."""

import numpy as np
import pytest
import torch

from support.draft_models.drafters import tiny_assistant, tiny_drafter
from support.engines.drafting import BY_CHANCE, assert_proposals_are_the_references
from support.engines.engine import complete, plan_for, request, start_engine
from support.engines.loading import listed_bytes, load_rank
from support.engines.matching import assert_matches_transformers, emulated_logprob_error
from support.engines.memory import tensors_in
from support.kernels.cuda_kernels import DEVICES, emulated, error, launcher, weights
from support.kernels.emulator import EmulatedKernels
from support.models.gguf_files import with_keys, with_tensors
from support.models.tiny import quantised, tiny_model
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.batch import Batch
from tandem.placement.schema.options import PlanRefused
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.weights import host_matrix

# The first has a window of 24 and four KV heads. The second has a window of 70, one KV head and wide MLPs.
E4B, E2B = 0, 3

slow = pytest.mark.slow
each_kind = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@each_kind
@pytest.mark.parametrize(
    ("variant", "file", "layout"),
    [
        (E2B, "hf", dict(devices=2, split_mode="layer", limits=dict(prefill_chunk=200))),
        pytest.param(E2B, "gguf", dict(devices=3, limits=dict(prefill_chunk=50)), marks=slow),
        pytest.param(E4B, "gguf", dict(devices=1, limits=dict(prefill_chunk=280)), marks=slow),
        pytest.param(E4B, "hf", dict(devices=2, tensor_split=(3, 1)), marks=slow),
        pytest.param(E4B, "gguf", dict(devices=4, split_mode="auto", tensor_parallel_size=2), marks=slow),
    ],
    ids=str,
)
def test_it_matches_transformers(variant, file, layout, kind):
    """The longest prompt passes the window, and goes round a ring unless the chunks are long."""
    model = tiny_model("gemma4e", variant)
    assert_matches_transformers(model, getattr(model, file), kind, **layout)


@slow
def test_the_gpu_kernels_match_transformers_in_the_emulator():
    assert emulated_logprob_error(tiny_model("gemma4e", E2B)) < 0.05


def test_a_prefill_may_run_the_shared_layers_for_only_each_spans_last_token(monkeypatch):
    path, kernels, counts = tiny_model("gemma4e", E2B).gguf, CpuKernels(1), []
    plan, attend = plan_for(path), kernels.paged_attention
    monkeypatch.setattr(kernels, "paged_attention", lambda q, *rest: (counts.append(len(q)), attend(q, *rest))[1])
    model = load_rank(describe(open_checkpoint(path)), plan, plan.shards[0], kernels)
    positions, spans = torch.cat([torch.arange(90), torch.arange(5)]).int(), torch.tensor([[0, 90], [90, 5]]).int()
    batch = Batch(positions, (torch.arange(95) >= 90).int(), spans, torch.arange(8).int().view(2, 4), 90, False)
    tokens = 300 + torch.arange(95).int()
    every, last = (model.forward(model.embed(tokens), batch, tokens=tokens, last_only=each) for each in (False, True))
    assert counts == [95] * 10 + [2] * 4
    torch.testing.assert_close(last[[89, 94]], every[[89, 94]])


def test_the_last_tier_keeps_the_layers_whose_caches_later_ones_read():
    path = tiny_model("gemma4e", E2B).gguf
    assert [tier.layers for tier in plan_for(path, devices=2, split_mode="layer").tiers] == [(0, 1), (1, 7)]
    with pytest.raises(PlanRefused, match="has 2 to share out"):
        plan_for(path, devices=3, split_mode="layer", tensor_split=(1, 1, 1))


def test_the_unused_keys_and_values_of_googles_files_are_not_loaded(tmp_path):
    model = tiny_model("gemma4e", E2B)
    unused = {f"blk.5.attn_{name}.weight": np.ones((64, 96), np.float32) for name in ("k", "v", "k_norm")}
    path = with_tensors(model.gguf, tmp_path / "model.gguf", unused)
    assert plan_for(path).shards[0].slices == plan_for(model.gguf).shards[0].slices


@slow
@each_kind
@pytest.mark.parametrize("layout", [dict(devices=2), dict(devices=2, split_mode="layer")], ids=str)
def test_the_assistant_proposes_what_transformers_does(layout, kind):
    target = tiny_model("gemma4e", E4B)
    drafter = tiny_assistant(target)
    with start_engine(target.gguf, drafter.gguf, kind=kind, limits=BY_CHANCE, **layout) as engine:
        assert_proposals_are_the_references(engine, drafter, target, [target.cases[i].prompt for i in (0, 3)], kind)


@slow
def test_an_assistants_clusters_of_tokens_are_not_loaded(tmp_path):
    target = tiny_model("gemma4e", E4B)
    plain, clusters = tiny_assistant(target).gguf, {"masked_embd_centroids.weight": np.ones((8, 192), np.float32)}
    clustered = with_tensors(plain, tmp_path / "assistant.gguf", clusters | {"masked_embd_ordering": np.arange(512)})
    assert plan_for(target.gguf, clustered).shards[0].slices == plan_for(target.gguf, plain).shards[0].slices


@slow
@each_kind
def test_eagle3_proposes_what_its_authors_code_does(kind):
    target = tiny_model("gemma4e", E4B)
    drafter = tiny_drafter("eagle3", target, 0)
    with start_engine(target.gguf, drafter.gguf, kind=kind, limits=BY_CHANCE, devices=2, split_mode="layer") as engine:
        assert_proposals_are_the_references(engine, drafter, target, [target.cases[3].prompt], kind)


@slow
def test_a_drafter_changes_no_bit():
    model, results = tiny_model("gemma4e", E2B), []
    for ngram in (False, True):  # The penalty makes the text repeat itself, which gives the drafter something to find.
        with start_engine(model.gguf, ngram=ngram) as engine:
            results += complete(engine, [request(model.cases[3].prompt, 150, logprobs=0, frequency_penalty=-0.2)])
    plain, drafted = results
    assert drafted.drafted > drafted.accepted > 0
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)


@slow
def test_the_plan_counts_what_each_gpu_rank_loads():
    path = quantised(tiny_model("gemma4e", E4B), ["F16", "Q4_K"])
    plan, architecture = plan_for(path, devices=3, kind="cuda"), describe(open_checkpoint(path))
    for shard in plan.shards:
        model = load_rank(architecture, plan, shard, EmulatedKernels())
        held = [
            each for each in tensors_in(model, set()) if each.ndim < 4 and each.dtype in (torch.uint8, torch.float32)
        ]
        frequencies_and_a_scale = 4 * (32 + 64 + 1)
        assert sum(each.nbytes for each in held) - frequencies_and_a_scale == shard.weight_bytes + shard.host_bytes
        assert listed_bytes(model.kv_cache) == shard.cache_bytes


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
@pytest.mark.parametrize("name", ["Q6_K", pytest.param("Q8_0", marks=slow), pytest.param("BF16", marks=slow)])
def test_a_table_in_host_memory_gives_the_gguf_packages_rows(device, name, monkeypatch):
    """It has E2B's 35 runs for each token, and is repacked in pieces that end inside a token's rows."""
    monkeypatch.setattr(host_matrix, "_PIECE_BYTES", 50_000)
    kernels = (
        CpuKernels(1) if device == "cpu" else emulated() if device == "emulated" else CudaKernels(launcher(device))
    )
    (table, values), tokens = weights(name, 32, 35 * 256), torch.tensor([64, 95, 63, 96, 77], dtype=torch.int32)
    loaded = host_matrix.host_embedding(kernels, table, 35)
    rows = kernels.embed_runs(loaded, tokens.to(kernels.device), 64, 35).cpu()
    assert error(rows[[0, 1, 4]], values[[0, 31, 13]]) < 1e-3 and not rows[2:4].any()
    assert device == "cpu" or loaded not in kernels.untuned_matrices


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"attention.shared_kv_layers": 5}, "leaves some layers no earlier layer of their kind"),
        ({"attention.shared_kv_layers": 70}, "leaves some layers no earlier layer of their kind"),
        ({"attention.shared_kv_layers": 3}, "blk.3.attn_k.weight is missing"),
        ({"embedding_length_per_layer_input": 0}, "blk.0.inp_gate.weight belongs to a variant"),
        ({"embedding_length_per_layer_input": 96}, "blk.0.inp_gate.weight has shape"),
    ],
)
def test_a_file_we_would_misread_is_refused_by_name(keys, cause, tmp_path):
    keys = {f"gemma4.{key}": value for key, value in keys.items()}
    with pytest.raises(CheckpointError, match=f"model.gguf: .*{cause}"):
        describe(open_checkpoint(with_keys(tiny_model("gemma4e", E2B).gguf, tmp_path / "model.gguf", keys)))
