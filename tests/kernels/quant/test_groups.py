"""The group formats hold a quantiser's codes, scales and zero points without loss."""

import numpy as np
import pytest
import torch

from support.kernels.cuda_kernels import DEVICES, launcher
from tandem.kernels.ops.matmul.cuda_matrix import CudaMatrix
from tandem.kernels.quant.formats import GROUP_FORMATS, group_format
from tandem.kernels.quant.groups import write_blocks
from tandem.kernels.quant.tensor import QuantTensor


def written(name, codes, scales, zeros=None):
    """`codes` has a byte for each weight."""
    form, (rows, columns) = GROUP_FORMATS[name], codes.shape
    packed = codes[:, ::2] | codes[:, 1::2] << 4 if form.code == "INT4" else codes
    data = np.empty((rows, form.row_bytes(columns)), np.uint8)
    write_blocks(form, data, packed.numpy(), scales.float().numpy(), None if zeros is None else zeros.numpy())
    return QuantTensor(form, torch.from_numpy(data))


def random_codes(name, *shape):
    codes = torch.randint(1 << GROUP_FORMATS[name].code_bits, shape, generator=torch.Generator().manual_seed(0)).byte()
    return codes * (codes & 127 != 127) if name.startswith("FP8") else codes


def levels(name, codes, zeros):
    return codes.view(torch.float8_e4m3fn).float() if name.startswith("FP8") else codes.float() - zeros


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["INT4_G32", "INT8_G32", "FP8_G32"])
def test_every_finite_16_bit_scale_is_kept(name, dtype):
    scales = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float().nan_to_num(0, 0, 0).view(-1, 8)
    codes, zeros = random_codes(name, len(scales), 256), random_codes(name, 8, len(scales)).T
    expected = levels(name, codes, zeros.repeat_interleave(32, 1)) * scales.repeat_interleave(32, 1)
    assert written(name, codes, scales, zeros).dequantise().equal(expected)


@pytest.mark.parametrize("name", GROUP_FORMATS)
def test_a_float32_scale_of_a_row_or_a_matrix_covers_all_its_blocks(name):
    codes, bits = random_codes(name, 64, 384), GROUP_FORMATS[name].code_bits
    for scales in (torch.linspace(1e-5, 1, 64)[:, None], torch.tensor(0.1)):
        expected = levels(name, codes, 1 << bits - 1) * scales
        ours = written(name, codes, scales).dequantise()
        torch.testing.assert_close(ours, expected, atol=0, rtol=2**-12 if bits == 4 else 0)


def test_a_group_gets_the_largest_block_that_divides_it():
    names = [group_format("INT4", group).name for group in (32, 96, 704, 128, 5120)]
    assert names == ["INT4_G32", "INT4_G32", "INT4_G64", "INT4_G128", "INT4_G128"]
    assert group_format("FP8", 704).name == "FP8_G32" and group_format("INT8", 48) is None


def test_a_zero_point_beyond_four_bits_is_refused():
    with pytest.raises(ValueError, match="zero point is 16"):
        written("INT4_G32", random_codes("INT4_G32", 1, 32), torch.tensor(1), torch.tensor(16))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["INT4_G128", "INT8_G128", "FP8_G128"])
def test_the_gpu_rounds_each_weight_once_even_under_a_tiny_scale(name, device):
    scales = torch.logspace(-7, 2, 64).bfloat16()[:, None]
    blocks = written(name, random_codes(name, 64, 256), scales, random_codes(name, 64, 2))
    assert CudaMatrix.stacked(launcher(device), [blocks]).dequantise().cpu().equal(blocks.dequantise().half())


@pytest.mark.parametrize(
    ("name", "code", "scale"),
    [("INT4_G32", 1, torch.nan), ("INT4_G32", 1, torch.inf), ("INT8_G32", 1, -300), ("FP8_G32", 255, 1)],
)
def test_the_gpu_refuses_numbers_that_half_precision_cannot_hold(name, code, scale):
    blocks = written(name, torch.full((1, 32), code, dtype=torch.uint8), torch.tensor(scale))
    with pytest.raises(ValueError, match=f"{name} weight is not a number, or too large"):
        CudaMatrix.stacked(launcher("emulated"), [blocks])
