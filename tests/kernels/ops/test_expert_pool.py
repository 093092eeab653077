"""The pool of host experts: on the CPU, on the emulated GPU, and on a GPU where there is one."""

import functools
import random
from dataclasses import replace

import pytest
import torch

from support.kernels.cuda_kernels import Recorder
from support.kernels.emulator import EmulatedKernels
from support.kernels.experts import INNER, TYPES, WIDTH, Layer
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.backends.cuda_startup import tune_once
from tandem.kernels.backends.reference import ReferenceKernels
from tandem.kernels.ops.activation.interface import SILU
from tandem.kernels.ops.check import Check, KernelError
from tandem.kernels.ops.moe.check import check_fused_moe
from tandem.kernels.ops.moe.expert_matmul import FEW_TOKENS, ExpertMatmul
from tandem.kernels.ops.moe.interface import ExpertBiases, Routes
from tandem.kernels.ops.moe.pool import ExpertPool
from tandem.kernels.runtime.launch import Launcher, compile_for
from tandem.kernels.tuning.moe_search import ExpertGroup
from tandem.kernels.tuning.trials import Trial
from tandem.workers.device.host_memory import lazy_zeros, mapped

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
EMULATED = pytest.param("emulated", marks=pytest.mark.slow)
each_pool = pytest.mark.parametrize("kind", ["reference", EMULATED, GPU])
LOCAL, LAYERS = range(3, 40), 4
OTHERS = [LOCAL[first::9] for first in range(1, 10)]  # These steps use each expert but the first once.


@functools.cache
def kernels_of(kind):
    if kind == "gpu":
        return CudaKernels(Launcher(torch.device("cuda", 0)))
    return {"reference": ReferenceKernels, "cpu": lambda: CpuKernels(2), "emulated": EmulatedKernels}[kind]()


def on_host(data, device):
    return mapped(lazy_zeros(*data.shape).copy_(data), device)


def pool_of(kind, slots, sizes=(48, 16, 80), extra=0):
    """The layers' experts are random bytes, and those of odd layers are smaller than a slot."""
    kernels, generator = kernels_of(kind), torch.Generator().manual_seed(0)
    pool = kernels.new_expert_pool(slots, sum(sizes), LAYERS, extra)
    for index in range(LAYERS):
        shapes = [(len(LOCAL), size) for size in (*sizes[:2], sizes[2] - 32 * (index % 2))]
        stored = [torch.randint(256, shape, dtype=torch.uint8, generator=generator) for shape in shapes]
        pool.add([on_host(each, kernels.device) for each in stored], LOCAL, prefetch_tokens=8)
    return pool


def fetch(layer, experts, decode=True):
    """Fetch one expert for each token, and require that the pool then has the bytes of all that are local."""
    layer.fetch(layer.slots.new_tensor(experts)[:, None], decode)
    own = [each - LOCAL.start for each in experts if each in LOCAL]
    assert all(has_bytes(layer, each) for each in own)


def has_bytes(layer, expert):
    slot = int(layer.slots[expert])
    return slot >= 0 and all(map(torch.equal, layer.in_slot(slot), (each[expert] for each in layer.stored)))


def blocks_for(pool, *slots):
    """Each block ends in part of a slot."""
    return [pool.data.new_zeros(each * pool.data.shape[1] + 32) for each in slots]


def held(pool):
    return {(each.index, LOCAL[i]) for each in pool.layers for i, slot in enumerate(each.slots.tolist()) if slot >= 0}


def decode_steps(pool, steps):
    for experts in steps:
        for layer in pool.layers:
            fetch(layer, list(experts))


def layers_with(pool, expert):
    return sum(each == expert for _, each in held(pool))


@each_pool
def test_decode_counts_each_local_expert_once_and_a_miss_evicts_one(kind):
    pool, rng, hits = pool_of(kind, 76), random.Random(0), 0
    for _ in range(60):
        for layer in pool.layers:
            before, key = held(pool), (layer.index, rng.choice(LOCAL))
            fetch(layer, [key[1], -1, key[1], LOCAL.stop, 0])
            hits += key in before
            assert held(pool) - before <= {key} and len(held(pool)) == 76
    assert pool.counts() == (hits, 60 * LAYERS - hits) and 50 < hits < 200


@each_pool
def test_an_expert_in_steady_use_outlasts_newer_ones_for_a_while(kind):
    """Each layer's share is 19 slots, so LRU would lose expert 3 to the 36 others."""
    pool = pool_of(kind, 76)
    decode_steps(pool, [[3]] * 12 + OTHERS)
    assert layers_with(pool, 3) == LAYERS and layers_with(pool, LOCAL[1]) == 0
    decode_steps(pool, OTHERS * 4)
    assert layers_with(pool, 3) == 0


@each_pool
@pytest.mark.parametrize("decode", [True, False], ids=["the last step", "a long prefill's last tokens"])
def test_recent_experts_outlast_those_that_were_in_steady_use(kind, decode):
    pool, steady, new = pool_of(kind, 2 * len(LOCAL) + 24), LOCAL[: 24 if decode else 12], LOCAL[-6:]
    decode_steps(pool, [steady] * 10 + [steady[:1]] * 2)
    for layer in pool.layers:
        fetch(layer, list(new) if decode else [*LOCAL, *[*new] * 4], decode)
    assert all(layers_with(pool, each) == LAYERS for each in new)


@each_pool
def test_an_experts_uses_still_count_after_it_was_evicted(kind):
    pool = pool_of(kind, 2 * len(LOCAL))
    decode_steps(pool, [[3]] * 12)
    fetch(pool.layers[0], list(LOCAL), decode=False)  # The first two layers now fill the pool.
    pool.wait()
    assert layers_with(pool, 3) == 2
    decode_steps(pool, [[3], *OTHERS])
    assert layers_with(pool, 3) == LAYERS


@pytest.mark.parametrize("kind", ["emulated", GPU])
@pytest.mark.parametrize("slots", [2 * len(LOCAL), pytest.param(130, marks=pytest.mark.slow)])
def test_the_kernels_choose_the_references_slots_in_any_mix_of_steps(kind, slots):
    pools, rng = [pool_of(each, slots, extra=20) for each in ("reference", kind)], random.Random(slots)
    for _ in range(6):
        decode, count = rng.random() < 0.6, rng.choice([3, 7, 60])
        for pool in pools:
            if not decode:
                pool.shrink()
            elif not pool.extra_slots:
                pool.extend(blocks_for(pool, 4, 9))
        for index in range(LAYERS):
            experts = rng.choices(range(-1, 44), k=count)
            for pool in pools:
                fetch(pool.layers[index], experts, decode)
            assert all(a.slots.equal(b.slots.cpu()) for a, b in zip(*(each.layers for each in pools), strict=True))
    assert pools[0].counts() == pools[1].counts() > (0, 0) and pools[0].copied() == pools[1].copied() > slots


@each_pool
def test_extra_slots_fill_before_any_expert_is_evicted_and_the_latest_experts_outlast_them(kind):
    pool = pool_of(kind, 76, extra=30)
    before, blocks = held(pool), blocks_for(pool, 7, 0, 50)
    pool.extend(blocks)
    decode_steps(pool, [LOCAL[-7:]])
    latest = {(index, each) for index in range(LAYERS) for each in LOCAL[-7:]}
    assert held(pool) == before | latest and len(before | latest) == 104
    decode_steps(pool, [LOCAL[-8:]])
    assert len(held(pool)) == 106 and not blocks[2][23 * pool.data.shape[1] :].any()
    pool.shrink()
    for block in blocks:
        block.zero_()
    assert len(held(pool)) == 76 and latest <= held(pool)
    assert all(has_bytes(pool.layers[index], each - LOCAL.start) for index, each in held(pool))
    decode_steps(pool, OTHERS[:3])
    assert len(held(pool)) == 76 and not any(block.any() for block in blocks)


@each_pool
def test_the_oldest_slots_go_first_if_one_thread_has_them_all(kind):
    """A thread of the kernel reads every 512th slot."""
    kernels = kernels_of(kind)
    pool = kernels.new_expert_pool(2048, 48, 2048)
    layer = pool.add([on_host(torch.zeros(6, 16, dtype=torch.uint8), kernels.device)] * 3, range(6), 1)
    pool._stamps.fill_(9)[[1031, 7, 1543, 519, 8]] = pool._stamps.new_tensor([2, 3, 4, 5, 6])
    pool._counters[0] = 9
    layer.fetch(layer.slots.new_tensor([range(1, 6)]), True)
    assert layer.slots.tolist() == [0, 1031, 7, 1543, 519, 8]


@each_pool
def test_a_long_prefill_copies_ahead_and_keeps_what_decode_and_its_last_tokens_have_used(kind):
    """Each layer's share is 24 slots, so the last 24 tokens count."""
    pool = pool_of(kind, 2 * len(LOCAL) + 24)
    for layer in pool.layers:
        fetch(layer, [37, 38, 39])
    for layer in pool.layers:
        assert not layer.index or {(layer.index, each) for each in LOCAL} <= held(pool)
        fetch(layer, [*LOCAL, *[4, 5] * 12], decode=False)
    assert {(index, each) for index in range(LAYERS) for each in (4, 5)} <= held(pool) and (0, 6) not in held(pool)
    for layer in pool.layers:
        fetch(layer, [37, 38, 39])
    assert pool.counts() == (12, 12)
    pool.reset_counts()
    assert pool.counts() == (0, 0)
    fetch(pool.layers[-1], [37])
    assert pool.counts() == (1, 0)


@each_pool
def test_a_later_part_of_a_long_prefill_copies_nothing_and_its_experts_are_kept(kind):
    pool = pool_of(kind, 2 * len(LOCAL) + 24)
    for layer in pool.layers:
        fetch(layer, [20] * 8, decode=False)
        before = held(pool)
        fetch(layer, [38, 39], decode=False)
        assert held(pool) == before
    pool.wait()
    assert layers_with(pool, 38) == layers_with(pool, 39) == LAYERS > layers_with(pool, 20)


@each_pool
def test_a_long_prefill_does_not_evict_what_it_has_yet_to_use(kind):
    """The last layer's experts are the oldest, and the pool has to give up some that decode has used."""
    pool = pool_of(kind, 2 * len(LOCAL) + 20)
    for layer in reversed(pool.layers):
        fetch(layer, list(LOCAL[:10]))
    for layer in pool.layers[:3]:
        assert {(3, each) for each in LOCAL[:10]} <= held(pool)
        fetch(layer, list(LOCAL), decode=False)


@each_pool
def test_decode_may_evict_what_a_paused_prefill_has_copied_ahead(kind):
    pool = pool_of(kind, 2 * len(LOCAL))
    for layer in pool.layers:
        fetch(layer, list(LOCAL), decode=False)
        pool.wait()
        for each in pool.layers:
            fetch(each, list(LOCAL[::2]))


@pytest.mark.parametrize("kind", ["emulated", GPU])
def test_experts_that_take_several_rounds_of_the_copy_arrive_whole(kind):
    stored = [torch.randint(256, (2, size), dtype=torch.uint8) for size in (300_016, 16, 400_048)]
    pool = kernels_of(kind).new_expert_pool(2, 700_096, 1)
    layer = pool.add([on_host(each, pool.data.device) for each in stored], range(2), 1)
    assert has_bytes(layer, 0) and has_bytes(layer, 1)


def test_a_pool_of_less_than_two_layers_is_refused():
    with pytest.raises(ValueError, match="too small a pool for layer 1"):
        pool_of("reference", 2 * len(LOCAL) - 1)


def through_smallest_pool(kernels, layers):
    stored = [
        [
            on_host(kernels.packed(each).view(len(own.local), -1), kernels.device)
            for each in (own.gate, own.up, own.down)
        ]
        for own in layers
    ]
    slot_bytes = max(sum(each.shape[1] for each in own) for own in stored)
    pool = kernels.new_expert_pool(2 * len(layers[0].local), slot_bytes, len(layers), 2)
    return [replace(own, pooled=pool.add(data, own.local, 20)) for own, data in zip(layers, stored, strict=True)]


def three_layers(kernels, **sizes):
    """Each layer has the experts in another order."""
    layer = Layer(kernels, **sizes)
    layers = [Layer(kernels, **sizes).experts for _ in range(3)]
    for shift, own in enumerate(layers):
        for each in (own.gate, own.up, own.down):
            data = kernels.packed(each).view(len(own.local), -1)
            data.copy_(data.roll(shift, 0))
    return layer, layers


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [
        *((kind, 25) for kind in ("reference", "cpu")),
        pytest.param("emulated", FEW_TOKENS + 1, marks=pytest.mark.slow),
        pytest.param("gpu", 2048, marks=pytest.mark.gpu),
    ],
)
def test_the_smallest_pool_gives_the_resident_experts_bits(kind, tokens):
    kernels = kernels_of(kind)
    layer, resident = three_layers(kernels)
    pooled = through_smallest_pool(kernels, resident)
    pool = pooled[0].pooled.pool
    for count, decode in ((1, True), (tokens, False), (8, True), (5, False)):
        pool.extend(blocks_for(pool, 1, 1)) if count == 8 else pool.shrink()
        x, *routes = (each.to(kernels.device) for each in layer.inputs(count))
        ours, theirs = ([kernels.fused_moe(x, Routes(*routes), e, decode) for e in own] for own in (pooled, resident))
        assert all(map(torch.equal, ours, theirs)) and not theirs[0].equal(theirs[1])
    assert pool.counts()[1] > 0


@pytest.mark.parametrize("kind", ["emulated", GPU])
@pytest.mark.parametrize("tokens", [8, 16])
def test_a_decode_steps_matmuls_leave_the_missed_experts_in_their_slots(kind, tokens):
    kernels = kernels_of(kind)
    layer, resident = three_layers(kernels)
    for own, pooled in zip(resident, through_smallest_pool(kernels, resident), strict=True):
        x, *routes = (each.to(kernels.device) for each in layer.inputs(tokens))
        assert kernels.fused_moe(x, Routes(*routes), pooled, True).equal(
            kernels.fused_moe(x, Routes(*routes), own, True)
        )
        assert all(has_bytes(pooled.pooled, each) for each in range(len(own.local)))
    assert pooled.pooled.pool.counts()[1] > 0


@pytest.mark.parametrize("kind", ["reference", EMULATED, GPU])
def test_the_start_up_check_passes(kind):
    Check(check_fused_moe, (TYPES, WIDTH, INNER, SILU, True, True)).run(kernels_of(kind))


def test_the_start_up_check_catches_an_expert_that_was_not_copied(monkeypatch):
    right = ExpertPool.copy
    monkeypatch.setattr(
        ExpertPool, "copy", lambda pool, layer: len(pool.layers) - 1 == layer.index < 2 and right(pool, layer)
    )
    with pytest.raises(KernelError, match="experts differs"):
        Check(check_fused_moe, (TYPES, WIDTH, INNER, SILU, False, True)).run(ReferenceKernels())


def test_the_tuner_times_pooled_experts_on_filled_slots_and_under_the_resident_key():
    kernels = EmulatedKernels()
    _, resident = three_layers(kernels)
    for own, pooled in zip(resident, through_smallest_pool(kernels, resident), strict=True):
        kernels.register_experts(pooled, 2)
        timed, _ = kernels.untuned_experts.pop()
        gates = [timed.pooled.in_slot(slot)[0] for slot in timed.pooled.slots.tolist()]
        assert torch.stack(gates).equal(pooled.pooled.stored[0][[0, 1, 0]])
        assert ExpertMatmul(timed, True).shape == ExpertMatmul(own, True).shape and timed.gate is pooled.gate


@pytest.mark.parametrize("pooled", [(0,), (2,), (0, 1, 2)], ids=str)
def test_the_tuner_times_only_kernels_that_it_has_loaded_if_some_layers_are_pooled(pooled):
    kernels = CudaKernels(Recorder((8, 6)))
    _, resident = three_layers(kernels)
    layers = [each if i in pooled else resident[i] for i, each in enumerate(through_smallest_pool(kernels, resident))]
    group = ExpertGroup(kernels.launch, [ExpertMatmul(each, True) for each in layers], 2)
    config = group.first.default_config(1, few=True)
    timed, kernels.launch.sources = group.timed_work(Trial(config, 1)), {}
    for work in timed:
        work()
    assert len(timed) > 1 and kernels.launch.sources.keys() == group.kernels(config).keys()


@pytest.mark.parametrize(
    "gpu", [(8, 6), *(pytest.param(each, marks=pytest.mark.slow) for each in [(8, 9), (9, 0), (12, 0)])], ids=str
)
def test_the_kernels_compile_for_users_gpus(gpu):
    kernels = CudaKernels(Recorder(gpu))
    layer = Layer(kernels, types=["Q8_0"] * 3)
    (layer.experts,) = through_smallest_pool(kernels, [layer.experts])
    layer.ours(*layer.inputs(1))
    if gpu != (8, 6):
        layer.experts = replace(layer.experts, biases=ExpertBiases(*layer.dense))
        layer.ours(*layer.inputs(FEW_TOKENS + 1), invariant=False)
    sources = [source for source in kernels.launch.sources.values() if "Pooled" in source or "expert_pool" in source]
    assert len(sources) >= 4 and all(compile_for(source, gpu).startswith(b"\x7fELF") for source in sources)


@pytest.mark.gpu
def test_a_graph_fills_the_pool_for_new_routes_with_tuned_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path))
    monkeypatch.setenv("TANDEM_TUNE", "4")
    kernels = CudaKernels(Launcher(torch.device("cuda", 0)))
    _, resident = three_layers(kernels, types=("Q4_K", "Q4_K", "Q5_0"), width=2816, inner=704, count=33)
    pooled = [kernels.register_experts(each, 8) for each in through_smallest_pool(kernels, resident)]
    tune_once(kernels, 512)
    x, logits, positions = torch.zeros(8, 2816).half().cuda(), torch.zeros(8, 33).cuda(), torch.arange(8).int().cuda()

    def step(layers):
        return [kernels.fused_moe(x, kernels.topk_softmax(logits, 8, positions), each, True) for each in layers]

    step(pooled)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = step(pooled)
    pool = pooled[0].pooled.pool
    for index in range(20):
        if not index % 4:
            pool.extend(blocks_for(pool, 1, 1)) if index % 8 else pool.shrink()
        x.normal_(), logits.normal_(), graph.replay()
        assert all(map(torch.equal, outputs, step(resident)))
    assert all(each.gate.decode_choices for each in pooled) and pool.counts()[1] > 100
