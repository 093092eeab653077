"""What the tests of the CUDA kernels share."""

import functools

import pytest
import torch

from support.emulator import EmulatedKernels
from support.tiny import dequantised, random_blocks
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.quant.tensor import QuantTensor
from tandem.kernels.runtime.launch import Launcher
from tandem.kernels.tuning.matmul_search import candidates

DEVICES = ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)]


@functools.cache
def emulated():
    return EmulatedKernels()


@functools.cache
def launcher(device):
    return emulated().launcher if device == "emulated" else Launcher(torch.device("cuda", 0))


def weights(name, rows, columns, seed=0, spread=None):
    """The blocks, and what the gguf package makes of them."""
    data = random_blocks(name, rows, columns, seed, spread=spread or columns**-0.5)
    expected = dequantised(name, data)
    return QuantTensor(FORMATS[name], torch.from_numpy(data)), torch.from_numpy(expected)


def error(ours, expected):
    return float((ours.cpu().float() - expected).norm() / expected.norm())


def offered(matrix, ring):
    like = matrix.default_config(1)._replace(ring=ring, lean=matrix.suits_lean)
    decode = [each for tokens in (2, 8, 16, 32, 64) for each in candidates(matrix, like, tokens)]
    return list(dict.fromkeys(decode))
