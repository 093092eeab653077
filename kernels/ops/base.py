"""The base class of every operation."""

from abc import ABC

import torch


class Ops(ABC):  # noqa: B024
    """Activations are contiguous [tokens, width] tensors on `device`."""

    device = torch.device("cpu")
    activation_dtype = torch.float32  # Matmul inputs have this type. Sums and the residual are always float32.
