"""Weights reach a device a piece at a time, and mean what the gguf package says they do."""

import numpy as np
import pytest
import torch

from support.kernels.cuda_kernels import emulated, error
from support.models.gguf_files import write_gguf
from support.models.tiny import dequantised, random_blocks
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.quant import streaming
from tandem.kernels.quant.formats import FORMATS
from tandem.placement.schema.plan import Slice
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.device.devices import kernels_for
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.weights.header import WeightSpec
from tandem.workers.weights.loader import WeightLoader

ROWS, COLUMNS, PIECE_BYTES = 600, 256, 9000  # There are more pieces than readers, and the last is short.
FIRST, SECOND = (WeightSpec(name, (ROWS, COLUMNS), FORMATS["Q8_0"]) for name in ("first", "second"))
MAKERS = {"cpu": lambda: CpuKernels(2), "emulated": emulated, "gpu": lambda: kernels_for(torch.device("cuda", 0), 1)}


@pytest.fixture(params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request):
    return MAKERS[request.param]()


@pytest.fixture
def file(tmp_path, monkeypatch):
    """Return the checkpoint and its two matrices. No read may be larger than a piece."""
    monkeypatch.setattr(streaming, "PIECE_BYTES", PIECE_BYTES)
    stored = [random_blocks("Q8_0", ROWS, COLUMNS, seed, spread=COLUMNS**-0.5) for seed in (0, 1)]
    tensors = {"first": ("Q8_0", stored[0]), "second": ("Q8_0", stored[1])}
    checkpoint = open_checkpoint(write_gguf(tmp_path / "model.gguf", tensors=tensors))
    read_into = checkpoint.read_into

    def bounded(name, rows, columns, out):
        assert out.nbytes <= PIECE_BYTES
        read_into(name, rows, columns, out)

    checkpoint.read_into = bounded
    return checkpoint, *(torch.from_numpy(dequantised("Q8_0", each)) for each in stored)


def loader_of(checkpoint, kernels, held):
    return WeightLoader(checkpoint, {"first": held, "second": held}, kernels)


def assert_holds(kernels, matrix, expected):
    x = torch.randn(3, expected.shape[1], generator=torch.Generator().manual_seed(0))
    ours = kernels.linear(x.to(kernels.device, kernels.activation_dtype), matrix, True)
    assert error(ours, x @ expected.T) < 0.02


def test_ranges_of_rows_of_two_tensors_are_stacked(file, kernels):
    checkpoint, *values = file
    loader = loader_of(checkpoint, kernels, Slice((5, 210), (0, COLUMNS), more_rows=((300, 599),)))
    rows = np.r_[5:210, 300:599]
    assert_holds(kernels, loader.matrix(FIRST, SECOND), torch.cat([each[rows] for each in values]))


@pytest.mark.parametrize("more", [(), ((192, 256),)])
def test_ranges_of_columns_are_joined(file, kernels, more):
    checkpoint, first, _ = file
    loader = loader_of(checkpoint, kernels, Slice((0, ROWS), (32, 160), more_columns=more))
    assert_holds(kernels, loader.matrix(FIRST), first[:, np.r_[32:160, 192 : 256 if more else 0]])


def test_alternating_ranges_of_rows_are_deinterleaved(file, kernels):
    checkpoint, first, _ = file
    matrices = loader_of(checkpoint, kernels, Slice((48, 528), (0, COLUMNS))).deinterleave(FIRST, 24)
    for matrix, expected in zip(matrices, first[48:528].view(-1, 2, 24, COLUMNS).unbind(1), strict=True):
        assert_holds(kernels, matrix, expected.flatten(0, 1))


def test_gate_and_up_rows_stay_in_their_pairs(file, kernels):
    checkpoint, gate, up = file
    matrix = loader_of(checkpoint, kernels, Slice((16, ROWS), (0, COLUMNS))).gated_matrix(FIRST, SECOND)
    x = torch.randn(3, COLUMNS, generator=torch.Generator().manual_seed(0))
    ours = kernels.gated_linear(x.to(kernels.device, kernels.activation_dtype), matrix, True)
    assert error(ours, torch.nn.functional.silu(x @ gate[16:].T) * (x @ up[16:].T)) < 0.03


def test_a_reader_that_finds_the_file_cut_short_stops_the_load(file, kernels):
    checkpoint, *_ = file
    with open(checkpoint.path, "r+b") as opened:
        opened.truncate(ROWS * COLUMNS)
    with pytest.raises(CheckpointError, match="was cut short"):
        loader_of(checkpoint, kernels, Slice((0, ROWS), (0, COLUMNS))).matrix(SECOND)
