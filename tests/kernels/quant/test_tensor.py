"""Dequantisation, compared with the gguf package's."""

import numpy as np
import pytest
import torch

from support.models.tiny import dequantised, random_blocks
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.quant.tensor import QuantTensor


@pytest.mark.parametrize("name", FORMATS)
def test_dequantisation_equals_the_gguf_packages(name):
    data = random_blocks(name, 5, 768)
    ours = QuantTensor(FORMATS[name], torch.from_numpy(data)).dequantise().numpy()
    np.testing.assert_allclose(ours, dequantised(name, data), rtol=1e-6, atol=1e-6)
