"""A vision tower's weights on one device, and the matmul that uses them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tandem.kernels.quant.formats import FORMATS, DeviceKind
from tandem.kernels.quant.tensor import FLOATS, QuantTensor
from tandem.workers.checkpoint.base import Checkpoint

# bfloat16 has float32's range. Gemma's tower overflows float16.
COMPUTE_TYPES = {"cuda": torch.bfloat16, "cpu": torch.float32}
BOUNDS = ("input_min", "input_max", "output_min", "output_max")

_Q8_0 = FORMATS["Q8_0"]
_ALLOCATION_BYTES = 512  # torch rounds a GPU's tensors up to this.


class Part(NamedTuple):
    """Some rows of a tensor, which has all its leading dimensions flattened."""

    tensor: str
    rows: tuple[int, int]
    is_matrix: bool  # Anything else is kept in float32.


def resident_bytes(checkpoint: Checkpoint, parts: Mapping[str, Part], kind: DeviceKind) -> int:
    total = 0
    for part in parts.values():
        info = checkpoint.tensors[part.tensor]
        dtype, count = _resident_type(part, info.type, kind), len(range(*part.rows)) * (1, *info.shape)[-1]
        total += (count * dtype.itemsize if dtype else _Q8_0.row_bytes(count)) + 2 * _ALLOCATION_BYTES
    return total


def expansion_bytes(checkpoint: Checkpoint, parts: Mapping[str, Part], kind: DeviceKind) -> int:
    """Return the temporary memory of the largest matrix that is not kept in the compute type."""
    matrices = ((part, checkpoint.tensors[part.tensor]) for part in parts.values() if part.is_matrix)
    others = (info for part, info in matrices if _resident_type(part, info.type, kind) != COMPUTE_TYPES[kind])
    return 8 * max((math.prod(info.shape) for info in others), default=0)


def _resident_type(part: Part, stored: str, kind: str) -> torch.dtype | None:
    """Return None for a Q8_0 matrix, which stays quantised. A CPU keeps 16-bit floats, and widens them for each use."""
    if not part.is_matrix:
        return torch.float32
    if stored == _Q8_0.name:
        return None
    return FLOATS[stored] if kind == "cpu" and stored in FLOATS else torch.bfloat16


class TowerWeights:
    def __init__(self, checkpoint: Checkpoint, parts: Mapping[str, Part], device: torch.device) -> None:
        self.device, self.dtype = device, COMPUTE_TYPES[device.type]
        self._tensors: dict[str, Tensor] = {}
        self._scales: dict[str, Tensor] = {}
        self._bounds: dict[str, float] = {}
        for name, part in parts.items():
            info = checkpoint.tensors[part.tensor]
            data = torch.from_numpy(checkpoint.read(part.tensor, part.rows, (0, (1, *info.shape)[-1])))
            stored, dtype = QuantTensor(FORMATS[info.type], data), _resident_type(part, info.type, device.type)
            if name.endswith(BOUNDS):
                self._bounds[name] = stored.dequantise().item()
            elif dtype:
                values = stored.dequantise().to(dtype)
                self._tensors[name] = (values if len(info.shape) > 1 else values[0]).to(device)
            else:
                blocks = data.unflatten(1, (-1, _Q8_0.block_bytes))
                self._scales[name] = blocks[..., :2].contiguous().view(torch.float16).to(device)
                self._tensors[name] = blocks[..., 2:].contiguous().view(torch.int8).to(device)

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def linear(self, x: Tensor, stem: str) -> Tensor:
        """Multiply by `stem.weight` in the compute type, with the bias and the bounds that the file has for it."""
        weight, bias = self._tensors[f"{stem}.weight"], self._tensors.get(f"{stem}.bias")
        if (scales := self._scales.get(f"{stem}.weight")) is not None:
            weight = (weight * scales.float()).flatten(1)
        x = self._clamp(x.to(self.dtype), f"{stem}.input")
        bias = None if bias is None else bias.to(self.dtype)
        return self._clamp(functional.linear(x, weight.to(self.dtype), bias), f"{stem}.output")

    def _clamp(self, x: Tensor, side: str) -> Tensor:
        low, high = self._bounds.get(f"{side}_min", -math.inf), self._bounds.get(f"{side}_max", math.inf)
        limit = torch.finfo(x.dtype).max  # torch refuses a finite bound that the type cannot hold.
        return x if low <= -limit and high >= limit else x.clamp(max(low, -limit), min(high, limit))
