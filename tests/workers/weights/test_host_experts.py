"""Experts and lookup tables in host memory, through the loader and through real engines."""

import itertools
import random
import re
import runpy
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from cuda.bindings import driver

from support.draft_models.deepseek_drafters import deepseek_drafter
from support.draft_models.drafters import tiny_assistant, tiny_drafter
from support.engines.engine import complete, plan_for, request, start_engine
from support.kernels.emulator import EmulatedKernels
from support.models.deepseek import tiny_deepseek
from support.models.flash_next import tiny_flash_next
from support.models.tiny import quantised, tiny_model
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.backends.reference import ReferenceKernels
from tandem.kernels.batch import Batch
from tandem.placement.schema.plan import Slice
from tandem.workers.device import host_memory
from tandem.workers.device.heartbeat import Heartbeat
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.weights import host_experts, host_matrix
from tandem.workers.weights.header import Header
from tandem.workers.weights.host_experts import HostExperts
from tandem.workers.weights.loader import WeightLoader

slow = pytest.mark.slow
each_kind = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
SMALLEST_POOL = dict(cpu_moe_layers=range(99), moe_cache_mib=0)
CHUNK = 128


def file_of(family):
    """In the quantised copies, the layers' experts differ in type and size."""
    if family == "deepseek4":
        return tiny_deepseek().gguf
    if family == "qwen4exp":
        return tiny_flash_next().gguf
    if family == "qwen3moe":
        return quantised(tiny_model(family, 1), ["Q4_K", "Q6_K", "F8_E4M3", "Q5_0"], only="ffn_")
    return quantised(tiny_model(family), ["NVFP4"], only="ffn_") if family == "qwen35moe" else tiny_model(family).gguf


def drafter_of(family, drafter):
    if family == "qwen4exp":
        return dict(draft=tiny_flash_next("mtp-model").gguf)
    if drafter in ("mtp", "dspark"):
        return dict(draft=deepseek_drafter(drafter))
    if drafter == "qwen3":
        return dict(draft=tiny_model(drafter).gguf)
    if drafter in ("dflash2", "eagle3"):
        return dict(draft=tiny_drafter(drafter, tiny_model(family)).gguf)
    if drafter == "assistant":
        return dict(draft=tiny_assistant(tiny_model(family)).gguf)
    return dict(draft=file_of(family)) if drafter == "itself" else dict(ngram=drafter == "ngram")


def prompt(seed, length):
    return random.Random(seed).choices(range(10, 200), k=length)


def outputs_at_1_and_8_streams(engine):
    """Each of the eight prompts fills a chunk, so none is prefilled together with another."""
    options = dict(logprobs=5, frequency_penalty=-2.0)  # The penalty gives an n-gram drafter repeats to find.
    alone = [complete(engine, [request(prompt(length, length), 12, **options)])[0] for length in (5, 2 * CHUNK + 9)]
    together = complete(engine, [request(prompt(seed, CHUNK), 10, **options) for seed in range(8)])
    assert not any(each.error for each in alone + together)
    return [(each.tokens, each.logprobs) for each in alone + together], sum(each.drafted for each in alone + together)


@each_kind
@pytest.mark.parametrize(
    ("family", "drafter", "layout"),
    [
        ("qwen3moe", "ngram", {}),
        *(
            pytest.param(*each, marks=slow)
            for each in [
                ("qwen3moe", "itself", dict(devices=2, tensor_split=(3, 1))),
                ("qwen35moe", "ngram", dict(devices=2, split_mode="layer", tensor_split=(3, 1))),
                ("qwen35moe", "ngram", dict(devices=2, dense_weights="replicated")),
                ("gemma4moe", "assistant", dict(devices=2)),
                ("deepseek4", "mtp", dict(devices=2)),
                ("deepseek4", "dspark", {}),
                ("qwen4exp", "mtp", dict(devices=2)),
                ("qwen3next", "qwen3", {}),
                ("gptoss", "ngram", dict(devices=2)),
            ]
        ),
    ],
    ids=str,
)
def test_the_smallest_pool_gives_the_resident_models_bits(family, drafter, layout, kind):
    options = dict(kind=kind, ctx_size=2048, limits=dict(parallel=8, prefill_chunk=CHUNK)) | layout
    for drafting in ({}, drafter_of(family, drafter)):
        with start_engine(file_of(family), **options, **drafting) as engine:
            (expected, _), slices = outputs_at_1_and_8_streams(engine), [each.slices for each in engine.plan.shards]
        with start_engine(file_of(family), **options, **drafting, **SMALLEST_POOL) as engine:
            assert [each.slices for each in engine.plan.shards] == slices
            outputs, drafted = outputs_at_1_and_8_streams(engine)
            counts = [shard.call("memory") for shard in engine.shards]
        assert outputs == expected and bool(drafted) == bool(drafting)
        assert all(each["expert_hits"] for each in counts) and counts[0]["expert_misses"]


@each_kind
@pytest.mark.parametrize(
    ("family", "drafter", "layout"),
    [
        ("qwen35moe", "ngram", {}),
        *(
            pytest.param(*each, marks=slow)
            for each in [
                ("qwen35moe", "dflash2", dict(devices=2, split_mode="layer")),
                ("qwen35moe", "eagle3", dict(draft_inline=True)),
                ("gemma4moe", "assistant", dict(devices=2)),
                ("deepseek4", "mtp", dict(devices=2, split_mode="layer")),
                ("deepseek4", "dspark", {}),
                ("qwen4exp", "mtp", dict(devices=2)),
                ("gptoss", "ngram", {}),
            ]
        ),
    ],
    ids=str,
)
def test_snapshots_taken_inside_a_step_give_the_resident_models_bits_and_drafts(family, drafter, layout, kind):
    """The second prompt is cut where it leaves the first, and near its end. The last two resume from those cuts."""
    limits = dict(prefill_chunk=1024, reuse_prefixes=True, snapshots=6, int8_prefill=kind == "cuda")
    options = dict(kind=kind, ctx_size=2048, limits=limits) | layout | drafter_of(family, drafter)
    shared, results = prompt(0, 270), []
    prompts = [shared + prompt(1, 130), shared + prompt(2, 320), shared + prompt(3, 9), shared + prompt(2, 329)]
    for placement in ({}, SMALLEST_POOL):
        with start_engine(file_of(family), **options, **placement) as engine:
            turns = [[output for _, output in engine.stream([request(each, 6, logprobs=3)])] for each in prompts]
        assert [turn[0].cached for turn in turns] == [0, 0, 256, 576]
        results.append([[(each.tokens, each.logprobs, each.draft) for each in turn] for turn in turns])
    assert results[0] == results[1]


def test_a_prompt_with_a_snapshot_copies_each_expert_at_most_once():
    limits = dict(prefill_chunk=1024, reuse_prefixes=True, snapshots=2)
    with start_engine(file_of("qwen35moe"), limits=limits, **SMALLEST_POOL) as engine:
        (shard,), (planned,) = engine.shards, engine.plan.shards
        before = shard.call("memory")["expert_copies"]
        complete(engine, [request(prompt(0, 380), 1)])
        copies = shard.call("memory")["expert_copies"] - before
    assert 0 < copies <= len(planned.host_experts) * planned.pool_slots // 2


@each_kind
def test_decode_steps_in_the_pauses_of_a_prefill_change_no_bit(kind):
    """The second prompt arrives while the first decodes, and is long enough to pause between layers."""
    path, results = file_of("qwen3moe"), []
    options = dict(kind=kind, ctx_size=2048, limits=dict(prefill_chunk=600, decode_share=0.5))
    for placement in ({}, SMALLEST_POOL):
        with start_engine(path, **options, **placement) as engine:
            requests = [request(prompt(0, 600), 60, logprobs=2), request(prompt(1, 600), 4, logprobs=2)]
            results.append([(each.tokens, each.logprobs) for each in complete(engine, requests)])
    assert results[0] == results[1]


@pytest.mark.gpu
@pytest.mark.parametrize("drafting", [{}, dict(mtp=True)], ids=["plain", "mtp"])
def test_decode_caches_experts_in_the_prefills_scratch_memory_and_stays_within_the_plan(drafting, tmp_path):
    """The second prompt is prefilled while the first decodes. The third comes later, and is cut near both its ends."""
    write = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/shaped_gguf.py"))["write"]
    write("qwen35moe-80b-a3b", path := tmp_path / "model.gguf", layers=4, routing="both")
    limits, results = dict(parallel=2, prefill_chunk=8192, decode_share=0.5, int8_prefill=True), []
    limits |= dict(reuse_prefixes=True, snapshots=4)
    options = dict(kind="cuda", memory=16 << 30, ctx_size=20480, limits=limits)
    for placement in ({}, SMALLEST_POOL):
        with start_engine(path, **options, **drafting, **placement) as engine:
            ids, (shard,), (planned,) = range(130_000, 138_192), engine.shards, engine.plan.shards
            replies = complete(engine, [request(list(ids), 300, logprobs=2), request(list(ids[::-1]), 4)])
            replies += complete(engine, [request([*ids[:330], *ids[331:]], 300, logprobs=2)])
            results.append([(each.tokens, each.logprobs) for each in replies])
            memory = shard.call("memory")
    print(memory, planned.pool_slots, planned.scratch_bytes, planned.total_bytes)
    assert results[0] == results[1] and memory["peak_bytes"] <= planned.total_bytes
    lent = (memory["expert_slots"] - planned.pool_slots) * planned.pool_bytes // planned.pool_slots
    assert planned.scratch_bytes / 2 < lent < planned.scratch_bytes


@pytest.mark.parametrize("family", ["qwen3moe", pytest.param("qwen35moe", marks=slow)])
def test_a_gpu_rank_pins_and_pools_what_the_plan_counts(family, monkeypatch):
    """The stacks are repacked one expert at a time, and must have the bytes of a stack that is repacked whole."""
    monkeypatch.setattr(host_matrix, "_PIECE_BYTES", 1)
    path = file_of(family)
    architecture, resident = describe(open_checkpoint(path)), plan_for(path, devices=2, kind="cuda")
    plan = plan_for(path, devices=2, kind="cuda", **SMALLEST_POOL)
    for shard, before in zip(plan.shards, resident.shards, strict=True):
        kernels, pinned = EmulatedKernels(), 0
        loader = WeightLoader(architecture.checkpoint, shard.slices, kernels, None, HostExperts(shard, kernels))
        for _, moe in architecture.layers:
            ours = moe.experts.load(loader, moe.top_k)
            whole = moe.experts.load(WeightLoader(architecture.checkpoint, shard.slices, kernels), moe.top_k)
            for stored, matrix in zip(ours.pooled.stored, (whole.gate, whole.up, whole.down), strict=True):
                assert stored.flatten().equal(kernels.packed(matrix).flatten())
                pinned += stored.nbytes
        assert (pinned, kernels.expert_pool.data.nbytes) == (shard.host_bytes, shard.pool_bytes)
        assert shard.weight_bytes == before.weight_bytes - pinned
        assert shard.total_bytes == before.total_bytes - pinned + shard.pool_bytes


@slow
def test_a_whole_layer_in_the_emulator_gives_the_resident_layers_bits():
    path, kernels, rows = file_of("qwen35moe"), EmulatedKernels(), torch.arange(8).int()
    architecture, (shard,) = describe(open_checkpoint(path)), plan_for(path, kind="cuda", **SMALLEST_POOL).shards
    x = torch.randn(8, architecture.hidden_size, generator=torch.Generator().manual_seed(0)).half()
    loaders = [
        WeightLoader(architecture.checkpoint, shard.slices, kernels, None, each)
        for each in (None, HostExperts(shard, kernels))
    ]
    layers = [[moe.load(loader, None) for loader in loaders] for _, moe in architecture.layers]
    for count, (resident, pooled) in itertools.product((1, 8), layers):
        batch = Batch(*[rows[:count]] * 4, count, True)
        assert pooled(x[:count], batch)[0].equal(resident(x[:count], batch)[0])
    assert kernels.expert_pool.counts()[1] > 0


def test_copies_inside_a_step_are_progress(monkeypatch):
    monkeypatch.setattr(host_experts, "HEARTBEAT", heartbeat := Heartbeat())
    path, kernels = file_of("qwen3moe"), ReferenceKernels()
    architecture, (shard,) = describe(open_checkpoint(path)), plan_for(path, **SMALLEST_POOL).shards
    loader = WeightLoader(architecture.checkpoint, shard.slices, kernels, None, HostExperts(shard, kernels))
    first, *_ = (moe.experts.load(loader, moe.top_k).pooled for _, moe in architecture.layers)
    heartbeat.read()
    for expert, is_missing in ((0, False), (4, True), (4, False)):
        first.fetch(torch.tensor([[expert]]), decode=True)
        assert heartbeat.read().progressed == is_missing


@slow
def test_loading_takes_within_5_percent_of_the_planned_store_and_pool(tmp_path):
    def status(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    write = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/shaped_gguf.py"))["write"]
    write("gemma4-26b-a4b", path := tmp_path / "model.gguf", layers=5, header_only=True)
    architecture, kernels = describe(open_checkpoint(path)), CpuKernels(2)
    (shard,) = plan_for(path, **SMALLEST_POOL).shards
    names = set(itertools.chain(*shard.host_experts))
    stacks = [each for part in architecture.sublayers for each in part.weights if each.name in names]
    planned = shard.pool_bytes + sum(each.shape[0] * each.format.row_bytes(each.shape[1]) for each in stacks)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = status("VmRSS")
    loader = WeightLoader(architecture.checkpoint, shard.slices, kernels, None, HostExperts(shard, kernels))
    loaded = [layer[1].parallel.moe.experts.load(loader, 8) for layer in architecture.layers]
    print(f"peak {(status('VmHWM') - before) / planned:.3f} of {planned / 2**30:.2f} GiB")
    assert all(each.pooled for each in loaded) and status("VmHWM") - before == pytest.approx(planned, rel=0.05)


@each_kind
def test_a_host_table_has_the_files_rows(kind):
    path, kernels = quantised(tiny_model("qwen3moe", 1), ["Q8_0"]), ReferenceKernels()
    kernels.device, checkpoint = torch.device(kind), open_checkpoint(path)
    rows, columns = checkpoint.tensors["token_embd.weight"].shape
    spec = Header(checkpoint).host_table("token_embd.weight", rows, columns)
    table = WeightLoader(checkpoint, {spec.name: Slice((7, 300), (0, columns))}, kernels).host_table(spec)
    stored = next(each.data for each in gguf.GGUFReader(path).tensors if each.name == spec.name)
    picked = table.data.index_select(0, torch.tensor([292, 0, 5], device=kind))
    assert table.rows == 293 and np.array_equal(picked.cpu().numpy(), stored[[299, 7, 12]].view(np.uint8))


def test_a_failure_to_pin_names_its_cause_and_the_remedy(monkeypatch):
    monkeypatch.setattr(driver, "cuMemHostRegister", lambda *_: (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,))
    with pytest.raises(host_memory.PinningError, match=r"CUDA_ERROR_OUT_OF_MEMORY.*Free some RAM.*--n-cpu-moe"):
        host_memory.device_address(host_memory.lazy_zeros(2, 4096))
