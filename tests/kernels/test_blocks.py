import gguf
import numpy as np
import pytest
import torch

from support.tiny import random_blocks
from tandem.kernels.blocks import Blocks
from tandem.kernels.formats import FORMATS


@pytest.mark.parametrize("name", FORMATS)
def test_dequantisation_equals_the_gguf_packages(name):
    kind, data = gguf.GGMLQuantizationType[name], random_blocks(name, 5, 768)
    assert (FORMATS[name].block, FORMATS[name].block_bytes) == gguf.GGML_QUANT_SIZES[kind]
    ours = Blocks(FORMATS[name], torch.from_numpy(data)).dequantise().numpy()
    np.testing.assert_allclose(ours, gguf.dequantize(data, kind), rtol=1e-6, atol=1e-6)
