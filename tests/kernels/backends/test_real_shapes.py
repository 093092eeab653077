"""The kernels take the real sizes of Qwen3-Next, Gemma 4 E2B and E4B, and gpt-oss, on every GPU that users have."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from support.engines.engine import complete, plan_for, request, start_engine
from support.engines.loading import load_rank
from support.kernels.cuda_kernels import Recorder, launcher
from support.kernels.emulator import EmulatedKernels
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.batch import Batch
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.moe.check import check_fused_moe
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.runtime.launch import compile_for
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint

pytestmark = pytest.mark.slow
script = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/shaped_gguf.py"))
write, shaped = script["write"], {name: sys.modules[f"shaped.{name}"] for name in ("gemma", "gpt_oss", "qwen3_next")}
LAYERS = {"qwen3-next-80b-a3b": 4, "gemma4-e2b": 20, "gemma4-e4b": 24, "gpt-oss-20b": 2}  # These have every kind.


class Recording(CudaKernels):
    def _dense_matmul(self, x, dense):
        return torch.empty(len(x), len(dense))


@pytest.fixture
def small(monkeypatch, tmp_path):
    """Return a writer of models with real widths, but few tokens and experts, and a layer of each kind."""

    def few_tokens(sizes):
        return replace(sizes, vocabulary=1024)

    gemma, gpt_oss, qwen = shaped.values()
    monkeypatch.setattr(qwen, "_EXPERTS", 16)
    for module in (gpt_oss, qwen):
        monkeypatch.setattr(module, "_SIZES", few_tokens(module._SIZES))
    smaller = {"gpt-oss-20b": lambda *arguments: gpt_oss.gpt_oss(24, 4, *arguments)}
    for name in ("e2b", "e4b"):
        sliding, _, _, wider = getattr(gemma, f"gemma4_{name}").args
        cut = replace(few_tokens(sliding), layers=4), 2, 2, wider
        smaller[f"gemma4-{name}"] = lambda quant, _, cut=cut: gemma._small(*cut, quant, None)
    for name, model in smaller.items():
        monkeypatch.setitem(script["MODELS"], name, model)
    return lambda model: (write(model, tmp_path / "model.gguf", layers=LAYERS[model]), tmp_path / "model.gguf")[1]


@pytest.mark.parametrize("gpu", [(8, 6), (8, 9), (9, 0), (12, 0)], ids=lambda gpu: "sm_{}{}".format(*gpu))
@pytest.mark.parametrize("model", LAYERS)
def test_every_launch_of_a_forward_pass_compiles_and_fits(model, gpu, small):
    path, kernels = small(model), Recording(Recorder(gpu))
    plan = plan_for(path, kind="cuda", limits=dict(prefill_chunk=512))
    rank = load_rank(describe(open_checkpoint(path)), plan, plan.shards[0], kernels)
    for count, invariant, kernels.int8_prefill in ((1, True, False), (40, False, False), (300, False, True)):
        positions, spans = torch.arange(count).int(), torch.tensor([[0, count]]).int()
        batch = Batch(positions, 0 * positions, spans, torch.arange(16).int()[None], count, invariant)
        rank.logits(rank.forward(rank.embed(positions), batch, tokens=positions)[-1:])
    assert len(kernels.launch.sources) > 15
    for source in kernels.launch.sources.values():
        assert compile_for(source, gpu).startswith(b"\x7fELF")


@pytest.mark.parametrize("device", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model", LAYERS)
def test_the_start_up_checks_pass(model, device, tmp_path):
    """The emulator is slow. It skips the checks without sizes, and takes an expert's two widths one at a time."""
    write(model, tmp_path / "header.gguf", header_only=True)
    kernels = EmulatedKernels() if device == "emulated" else CudaKernels(launcher("gpu"))
    for check in describe(open_checkpoint(tmp_path / "header.gguf")).checks(EngineConfig(parallel=1, prefill_chunk=1)):
        if device == "emulated" and check.function is check_fused_moe:
            types, width, intermediate, *rest = check.arguments
            narrow = max(FORMATS[name].block for name in types)
            for sizes in ((width, narrow), (narrow, intermediate)):
                Check(check_fused_moe, (types, *sizes, *rest)).run(kernels)
        elif device == "gpu" or any(isinstance(each, int) for each in check.arguments):
            check.run(kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("model", LAYERS)
def test_a_gpu_gives_the_cpus_first_token_its_log_probability(model, small):
    """The CPU rounds activations to 8 bits, so the two agree only roughly."""
    path, results = small(model), []
    for kind in ("cpu", "cuda"):
        with start_engine(path, kind=kind, limits=dict(prefill_chunk=512)) as engine:
            (done,) = complete(engine, [request(range(700), 4, logprobs=20)])
        results.append(dict(zip(done.logprobs[0].top_tokens, done.logprobs[0].top_logprobs, strict=True)))
    on_cpu, on_gpu = results
    assert len(shared := on_cpu.keys() & on_gpu.keys()) >= 12
    assert max(abs(on_cpu[token] - on_gpu[token]) for token in shared) < 0.4
