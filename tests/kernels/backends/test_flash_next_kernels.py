"""Qwen3.8-Flash-Next's CUDA kernels: emulated on the CPU, and on the GPU where there is one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.kernels.cuda_kernels import DEVICES, Recorder, emulated, launcher
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.backends.reference import ReferenceKernels
from tandem.kernels.batch import PAGE_TOKENS, to_device
from tandem.kernels.ops.check import Check, make_batch
from tandem.kernels.ops.gated_residual.check import check_gated_residual
from tandem.kernels.ops.ngram_embedding.check import check_ngram_embedding
from tandem.kernels.ops.ngram_embedding.interface import TABLE_TYPES
from tandem.kernels.ops.sparse_attention.check import check_indexer, check_sparse_attention
from tandem.kernels.ops.sparse_attention.interface import Indexer, IndexerState
from tandem.kernels.runtime.launch import compile_for

SMALL = [
    Check(check_gated_residual, (80, 96, "Q8_0")),
    Check(check_ngram_embedding, ("IQ4_NL", 160, 48)),
    Check(check_indexer, (5, 96, 6)),
    Check(check_sparse_attention, (64, "f16", 9, 3)),
]
OTHERS = [
    Check(check_gated_residual, (48, 40, "F16")),
    Check(check_gated_residual, (48, 512, "Q4_K")),
    Check(check_gated_residual, (48, 320, "F8_E4M3")),
    Check(check_ngram_embedding, ("F16", 8, 48, 4, 2)),
    *(Check(check_ngram_embedding, (name, 160, 48)) for name in TABLE_TYPES),
    Check(check_sparse_attention, (128, "q8_0", 9, 18)),
    Check(check_sparse_attention, (192, "q4_0", 9, 1)),
]
REAL = [
    Check(check_gated_residual, (2560, 320, "Q8_0")),
    Check(check_gated_residual, (2560, 320, "BF16")),
    Check(check_ngram_embedding, ("IQ4_NL", 160, 2560)),
    Check(check_indexer, (4, 128, 512)),
    Check(check_sparse_attention, (256, "f16", 512)),
    Check(check_sparse_attention, (256, "q8_0", 512)),
]


def kernels_on(device):
    return emulated() if device == "emulated" else CudaKernels(launcher(device))


def name_of(value):
    return f"{value.function.__name__}{value.arguments}" if isinstance(value, Check) else None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("check", SMALL, ids=name_of)
def test_awkward_sizes_match_the_reference(check, device):
    check.run(kernels_on(device))


@pytest.mark.parametrize("device", [pytest.param("emulated", marks=pytest.mark.slow), DEVICES[1]])
@pytest.mark.parametrize("check", OTHERS + REAL, ids=name_of)
def test_other_types_and_the_real_models_sizes_match_the_reference(check, device):
    check.run(kernels_on(device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("spans", "together"),
    [
        ([(0, 200, 3), (1, 550, 21), (0, 400, 1)], 11),  # A span is scored in parts.
        # The emulated GPU has fewer blocks than there are spans.
        pytest.param([(i % 2, 160 + 11 * i, 1 + 8 * (i == 33)) for i in range(36)], 99, marks=pytest.mark.slow),
    ],
)
def test_selection_is_exact_among_ties(spans, together, device, monkeypatch):
    """Small integers need no rounding. One token's scores are all zero."""
    pages, heads, size, rows = 9, 5, 96, sum(count for *_, count in spans)
    monkeypatch.setattr("tandem.kernels.ops.sparse_attention.cuda.INDEX_SCORE_BYTES", together * pages * PAGE_TOKENS)
    torch.manual_seed(0)
    batch = make_batch(spans, torch.randperm(2 * pages).view(2, -1).int(), False)
    queries, keys = torch.randint(-1, 2, (rows + 1, heads * size)), torch.randint(-1, 2, (2 * pages, 16, size)).half()
    queries[4], unused = 0, torch.zeros(size)

    def select(on):
        indexer, state = Indexer(heads, 37, unused, unused, unused, 1, 1), IndexerState(keys.to(on.device), unused)
        inputs = queries.to(on.device, on.activation_dtype), indexer, state, to_device(batch, on.device)
        return on.select_blocks(*inputs)[:rows].tolist()

    assert select(kernels_on(device)) == select(ReferenceKernels())


@pytest.mark.slow
@pytest.mark.parametrize("capability", [(8, 6), (8, 9), (9, 0), (12, 0)], ids=str)
def test_the_real_models_kernels_compile_for_users_gpus(capability, monkeypatch):
    for module in ("gated_residual", "ngram_embedding", "sparse_attention"):  # Nothing runs, so nothing is compared.
        for name in ("require_close", "require_invariant", "_check_selection"):
            monkeypatch.setattr(f"tandem.kernels.ops.{module}.check.{name}", lambda *_: None, raising=False)
    recorder = Recorder(capability)
    for check in [*REAL, *(Check(check_ngram_embedding, (name, 160, 2560)) for name in TABLE_TYPES)]:
        check.run(CudaKernels(recorder))
    assert len(recorder.sources) == 26
    with ThreadPoolExecutor(2) as pool:
        cubins = pool.map(compile_for, recorder.sources.values(), [capability] * len(recorder.sources))
        assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)
