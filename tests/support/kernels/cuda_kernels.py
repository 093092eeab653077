"""Helpers for the tests of the CUDA kernels."""

import functools

import pytest
import torch

from support.kernels.emulator import EmulatedKernels
from support.models.tiny import dequantised, random_blocks
from tandem.kernels.ops.matmul.cuda_matrix import CudaMatrix
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.quant.tensor import QuantTensor
from tandem.kernels.runtime.launch import Launcher, signature_of
from tandem.kernels.tuning.matmul_search import candidates

DEVICES = ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)]


@functools.cache
def emulated():
    return EmulatedKernels()


@functools.cache
def launcher(device):
    return emulated().launch if device == "emulated" else Launcher(torch.device("cuda", 0))


def weights(name, rows, columns, seed=0, spread=None):
    """Return a random quantised matrix, and the gguf package's dequantisation of it."""
    data = random_blocks(name, rows, columns, seed, spread=spread or columns**-0.5)
    expected = dequantised(name, data)
    return QuantTensor(FORMATS[name], torch.from_numpy(data)), torch.from_numpy(expected)


def inputs(tokens, columns):
    return torch.randn(tokens, columns, generator=torch.Generator().manual_seed(0)).half()


def stack(launch, columns, **rows):
    parts, dense = zip(*(weights(name, count, columns) for name, count in rows.items()), strict=True)
    return CudaMatrix.stacked(launch, parts), torch.cat(dense)


def error(ours, expected):
    return float((ours.cpu().float() - expected).norm() / expected.norm())


def offered(matrix, ring):
    like = matrix.default_config(1)._replace(ring=ring, lean=matrix.suits_lean)
    decode = [each for tokens in (2, 8, 16, 32, 64) for each in candidates(matrix, like, tokens)]
    return list(dict.fromkeys(decode))


class Recorder(Launcher):
    """This launcher runs nothing. It keeps each kernel's source, to be compiled for a GPU that is not there."""

    num_sms = 132

    def __init__(self, capability):
        super().__init__(torch.device("cpu"))
        self.capability, self.sources = capability, {}

    def __call__(self, kernel, grid, *arguments):
        assert kernel.shared_bytes <= (227 if kernel.cluster else 99) << 10
        self.sources[kernel] = kernel.source(signature_of(arguments))
