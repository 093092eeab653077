"""The CUDA kernels: emulated on the CPU, and on the GPU where there is one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.kernels.cpu_kernels import MASKS
from support.kernels.cuda_kernels import emulated, error, weights
from support.kernels.emulator import EmulatedKernels
from support.models.tiny import tiny_model
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.ops.activation.check import check_sigmoid_gate
from tandem.kernels.ops.attention.check import check_attention
from tandem.kernels.ops.check import Check, KernelError
from tandem.kernels.ops.delta_rule.check import check_delta_rule
from tandem.kernels.ops.matmul.check import check_matmul
from tandem.kernels.ops.norm.check import check_norm
from tandem.kernels.ops.sampling.check import check_sampling
from tandem.kernels.ops.sampling.interface import SamplerState
from tandem.kernels.ops.sampling.reference import ReferenceSampling
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.quant.tensor import QuantTensor
from tandem.kernels.runtime.launch import Launcher, compile_for
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint

# Each variant of a kernel costs a run of the compiler, so the emulator gives the whole start-up check to only some
# types. The others differ only in how a piece is read, which the tests of dequantisation and of stacks show.
CHECKED_WHEN_EMULATED = ("F32", "F16", "BF16", "Q4_0", "Q5_1", "Q8_0", "Q4_K", "Q6_K", "IQ3_XXS", "NVFP4")


@pytest.fixture(scope="module", params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request):
    return emulated() if request.param == "emulated" else CudaKernels(Launcher(torch.device("cuda", 0)))


@pytest.mark.parametrize("name", FORMATS)
def test_each_type_dequantises_to_the_gguf_packages_values_and_takes_the_planned_bytes(kernels, name):
    blocks, expected = weights(name, 21, {256: 768, 128: 384, 64: 448}.get(FORMATS[name].block, 416))
    matrix = kernels.matrix([blocks])
    torch.testing.assert_close(matrix.dequantise().cpu().float(), expected, rtol=2e-3, atol=float(expected.std()) / 100)
    _, multiple, bits = FORMATS[name].storage("cuda")
    assert matrix.parts[0].data.numel() == 32 * -(-blocks.columns // multiple) * multiple * bits / 8


@pytest.mark.parametrize("name", FORMATS)
def test_matmuls_match_the_reference(kernels, name):
    if isinstance(kernels, EmulatedKernels) and name not in CHECKED_WHEN_EMULATED:
        pytest.skip("only on a GPU")
    check_matmul(kernels, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FORMATS if name not in CHECKED_WHEN_EMULATED])
def test_the_other_types_pass_the_start_up_check_when_emulated(name):
    Check(check_matmul, (name,)).run(emulated())


def stack_of_the_other_types(kernels):
    names = [name for name in FORMATS if name not in CHECKED_WHEN_EMULATED]
    parts, dense = zip(*(weights(name, 19, 2304) for name in names), strict=True)
    x = torch.randn(7, 2304, generator=torch.Generator().manual_seed(0)).half()
    ours = kernels.linear(x.to(kernels.device), kernels.matrix(parts), True).split(19, 1)
    return {name: error(part, x.float() @ each.T) for name, part, each in zip(names, ours, dense, strict=True)}


def test_the_other_types_multiply_in_one_stack(kernels):
    assert {name: each for name, each in stack_of_the_other_types(kernels).items() if not each < 2e-3} == {}


def test_a_stack_of_mixed_types_gives_each_token_the_same_bits_at_every_batch_size(kernels):
    parts, expected = zip(weights("Q4_K", 40, 4608), weights("Q8_0", 8, 4608), weights("Q6_K", 19, 4608), strict=True)
    matrix, x = kernels.matrix(parts), torch.randn(37, 4608, generator=torch.Generator().manual_seed(0)).half()
    everything = kernels.linear(x.to(kernels.device), matrix, True)
    assert error(everything, x.float() @ torch.cat(expected).T) < 2e-3
    for count in (1, 8, 9, 20):
        assert kernels.linear(x[-count:].to(kernels.device), matrix, True).equal(everything[-count:])


@pytest.mark.parametrize("tokens", [3, 70])
def test_gate_and_up_may_differ_in_type(kernels, tokens):
    (gate, gate_values), (up, up_values) = weights("Q4_K", 24, 512), weights("Q6_K", 24, 512, seed=1)
    x = torch.randn(tokens, 512, generator=torch.Generator().manual_seed(0)).half()
    expected = torch.nn.functional.silu(x.float() @ gate_values.T) * (x.float() @ up_values.T)
    assert error(kernels.gated_linear(x.to(kernels.device), kernels.gated_matrix(gate, up), False), expected) < 3e-3


def test_a_weight_beyond_half_precision_is_refused(kernels):
    with pytest.raises(ValueError, match="too large"):
        kernels.matrix([QuantTensor(FORMATS["F32"], torch.full((8, 64), 1e6).view(torch.uint8))])


@pytest.mark.parametrize(
    ("size", "group", "start", "adjacent"),
    [(128, 3, 2110, False), (64, 1, 60, True), (80, 7, 130, True), (256, 2, 90, False)],
)
def test_attention_matches_the_reference(kernels, size, group, start, adjacent):
    torch.manual_seed(0)
    check_attention(kernels, size, adjacent, "f16", group=group, start=start)


@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_attention_keeps_within_its_mask(kernels, mask):
    torch.manual_seed(0)
    check_attention(kernels, 128, False, "f16", mask, start=2109)


@pytest.mark.parametrize("width", [96, 1120, 5120])
def test_the_norm_matches_the_reference(kernels, width):
    check_norm(kernels, width)


def test_sampling_draws_the_references_tokens(kernels):
    torch.manual_seed(0)
    check_sampling(kernels, positions=8)


@pytest.mark.parametrize(
    ("spread", "temperature", "top_p", "min_p"), [(1, 0.05, 0.5, 0), (1, 0.7, 0.9, 0.3), (2, 5, 0.9, 0), (90, 80, 1, 0)]
)
def test_sampling_cuts_before_an_extreme_temperature(kernels, spread, temperature, top_p, min_p):
    logits = spread * torch.randn(8, 1500, generator=torch.Generator().manual_seed(0))
    rows = torch.arange(len(logits), dtype=torch.int32)
    state = torch.tensor([[temperature, top_p, min_p, 0, 0, 1.0]]), torch.tensor([[20, 0, 1, 2, 0, 0, 1]]).int()
    inputs = logits, 0 * rows, rows, *state, rows[None]
    on_device = [each.to(kernels.device) for each in inputs]
    ours = kernels.sample(*on_device[:3], SamplerState(*on_device[3:]))
    assert ours.tolist() == ReferenceSampling().sample(*inputs[:3], SamplerState(*inputs[3:])).tolist()


@pytest.mark.parametrize("size", [pytest.param(40_000, marks=pytest.mark.slow), 270_000])
def test_sampling_skips_nothing_that_matters_in_a_long_row(kernels, size):
    """The likely tokens lie scattered, in one thread's bundle, or a lap of bundles apart; or the row is flat."""
    draws = torch.Generator().manual_seed(0)
    logits = torch.randn(4, size, generator=draws)
    places = [torch.randperm(size, generator=draws)[:30], 5 + 1024 * torch.arange(16), torch.arange(16) * 2**17 % size]
    for row, likely in zip(logits, places, strict=False):
        row[likely] = 14 + torch.rand(len(likely), generator=draws)
    rules = torch.tensor([(1, 0.95, 0, 20), (1, 0.6, 0, 0), (4, 1, 0, 1500), (1, 1, 0.4, 0), (1, 1, 0, 0)])
    reals = torch.cat([rules[:, :3], torch.tensor([0.0, 0, 1]).expand(len(rules), 3)], 1)
    integers = torch.randint(1000, (len(rules), 7), generator=draws, dtype=torch.int32)
    integers[:, 0], integers[:, 4:] = rules[:, 3], 0
    rows = torch.arange(len(logits) * len(rules), dtype=torch.int32)
    inputs = logits[rows % len(logits)], rows // len(logits), rows
    state = reals, integers, torch.zeros(len(rules), len(rows), dtype=torch.int32)
    on_device = [each.to(kernels.device) for each in (*inputs, *state)]
    ours = kernels.sample(*on_device[:3], SamplerState(*on_device[3:]))
    assert ours.tolist() == ReferenceSampling().sample(*inputs, SamplerState(*state)).tolist()


def test_the_start_up_check_catches_a_wrong_kernel(monkeypatch):
    kernels = emulated()
    monkeypatch.setattr(kernels, "embed", lambda *args: CudaKernels.embed(kernels, *args[:2], args[2] + 1))
    with pytest.raises(KernelError, match="embedding differs"):
        for each in describe(open_checkpoint(tiny_model("llama").gguf)).checks(
            EngineConfig(parallel=1, prefill_chunk=1)
        ):
            each.run(kernels)


def test_the_kernels_compile_for_users_gpus():
    """The emulator has held each kernel to 99 KB of shared memory. Each GPU gets a third of the variants."""
    others = check_norm, check_attention, check_sampling, check_sigmoid_gate, check_delta_rule
    for each in [*(Check(check_matmul, (name,)) for name in CHECKED_WHEN_EMULATED), *map(Check, others)]:
        each.run(emulated())
    stack_of_the_other_types(emulated())
    gpus, turns, jobs = [(8, 6), (8, 9), (12, 0)], {}, []
    for kernel, source in sorted(emulated().launch.sources.items()):
        turns.setdefault(kernel.function.split("<")[0], []).append(source)
    for sources in turns.values():
        jobs += [(sources[i % len(sources)], gpus[i % 3]) for i in range(max(3, len(sources)))]
    with ThreadPoolExecutor(2) as pool:
        assert all(cubin.startswith(b"\x7fELF") for cubin in pool.map(compile_for, *zip(*jobs, strict=True)))
