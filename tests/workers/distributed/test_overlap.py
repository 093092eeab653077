"""Tests that overlapping a prefill's sums with its matmuls changes no bit."""

import random

import pytest
import torch

from support.engines.engine import complete, plan_for, request, start_engine
from support.engines.sums import chosen_blocks, on_every_rank
from support.engines.watched_shard import NOTES, OverlappingShard
from support.kernels.emulator import EmulatedKernels
from support.models.tiny import random_blocks, tiny_model
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.ops.matmul import w8a8
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.quant.tensor import QuantTensor
from tandem.kernels.runtime.launch import Launcher
from tandem.workers.actors import standalone
from tandem.workers.layers.mlp import LoadedMLP

GPU, SLOW = pytest.mark.gpu, pytest.mark.slow


@pytest.mark.parametrize("kind", [pytest.param("emulated", marks=SLOW), pytest.param("cuda", marks=GPU)])
def test_the_int8_matmul_computes_each_block_when_it_is_taken_and_with_the_same_bits(kind, monkeypatch):
    kernels = EmulatedKernels() if kind == "emulated" else CudaKernels(Launcher(torch.device("cuda", 0)))
    kernels.int8_prefill, launched, multiply = True, [], w8a8.multiply
    weight = kernels.matrix([QuantTensor(FORMATS["Q8_0"], torch.from_numpy(random_blocks("Q8_0", 1040, 512)))])
    x = torch.randn(530, 512, generator=torch.Generator().manual_seed(0)).half().to(kernels.device)
    whole = kernels.linear(x, weight, False)
    monkeypatch.setattr(w8a8, "multiply", lambda *arguments: launched.append(0) or multiply(*arguments))
    blocks = [(block, len(launched)) for block in kernels.linear_in_blocks(x, weight, 256)]
    assert [(len(block), count) for block, count in blocks] == [(256, 1), (256, 2), (18, 3)]
    assert torch.cat([block for block, _ in blocks]).equal(whole)


@pytest.mark.parametrize(
    ("family", "bf16", "shares", "kind"),
    [
        ("qwen35", True, (1, 1), "cpu"),
        pytest.param("qwen35moe", False, (40, 1), "cpu", marks=SLOW),  # One rank has no heads.
        pytest.param("gemma4moe", True, (1, 1), "cpu", marks=SLOW),
        pytest.param("qwen35", True, (1, 1), "cuda", marks=GPU),
    ],
    ids=str,
)
def test_sums_in_blocks_give_the_same_output(family, bf16, shares, kind, tmp_path, monkeypatch):
    limits = dict(prefill_chunk=1024, bf16_all_reduce=bf16, int8_prefill=kind == "cuda")
    asked = request(random.Random(0).choices(range(512), k=600), 4, logprobs=5)

    def answer():
        with start_engine(tiny_model(family).gguf, devices=2, kind=kind, tensor_split=shares, limits=limits) as engine:
            return complete(engine, [asked])

    whole = answer()
    monkeypatch.setenv(NOTES, str(tmp_path / "notes"))
    monkeypatch.setattr(standalone, "Shard", OverlappingShard)
    assert answer() == whole and "block 256" in (tmp_path / "notes").read_text()


def test_a_subclass_that_changes_a_modules_output_changes_its_blocks_too():
    class Doubled(LoadedMLP):
        def __call__(self, x, batch):
            return 2 * x

    blocks = object.__new__(Doubled).in_blocks(torch.ones(3, 1), None, 2)
    assert [block.tolist() for block in blocks] == [[[2], [2]], [[2]]]


@SLOW
def test_both_ranks_keep_the_block_count_that_is_clearly_fastest_on_the_slower_one():
    timings = [([9, 8, 7, 8], [9, 8, 7, 8]), ([9, 8, 5, 5], [9, 7, 10, 10]), ([100, 99, 99, 101], [100, 99, 99, 101])]
    assert on_every_rank(chosen_blocks, plan_for(tiny_model("qwen3").gguf, devices=2), timings) == [[3, 2, 1]] * 2


@SLOW
def test_a_start_with_the_timing_gives_the_output_of_one_without(monkeypatch):
    model, answers = tiny_model("qwen35"), []
    for seconds in "01":
        monkeypatch.setenv("TANDEM_TUNE", seconds)
        with start_engine(model.gguf, devices=2, limits=dict(prefill_chunk=1024, int8_prefill=True)) as engine:
            answers += complete(engine, [request(model.cases[3].prompt, logprobs=5)])
    assert answers[0] == answers[1] and answers[0].tokens == model.cases[3].tokens
