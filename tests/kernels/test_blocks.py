import numpy as np
import pytest
import torch

from support.tiny import dequantised, random_blocks
from tandem.kernels.blocks import Blocks
from tandem.kernels.formats import FORMATS


@pytest.mark.parametrize("name", FORMATS)
def test_dequantisation_equals_the_gguf_packages(name):
    data = random_blocks(name, 5, 768)
    ours = Blocks(FORMATS[name], torch.from_numpy(data)).dequantise().numpy()
    np.testing.assert_allclose(ours, dequantised(name, data), rtol=1e-6, atol=1e-6)
