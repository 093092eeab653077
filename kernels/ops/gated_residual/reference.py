"""The gated residual in plain torch. The CPU backend runs this too, with its own matmul.

The loops take one token at a time, because torch's summation order and exponential depend on the shape.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from tandem.kernels.ops.gated_residual.interface import GatedResidualOps
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS
from tandem.kernels.ops.norm.reference import rms_norm


class ReferenceGatedResidual(GatedResidualOps):
    def add_and_norm_streams(
        self, streams: Tensor, output: Tensor | None, projected: Tensor | None, norm: Tensor | None, epsilon: float
    ) -> Tensor:
        each = streams.unflatten(1, (NUM_STREAMS, -1))
        if output is not None and projected is not None:
            weights = 2 * torch.stack([logits.sigmoid() for logits in projected[:, -NUM_STREAMS:] / NUM_STREAMS])
            each += weights[:, :, None] * output[:, None]
        if norm is None:
            return streams
        return torch.stack([rms_norm(token, epsilon) for token in each]).flatten(1) * norm.flatten()

    def mix_streams(self, normed: Tensor, projected: Tensor, up: Any, rank: int) -> Tensor:
        bottleneck = torch.stack([silu(token) for token in projected[:, :rank] / NUM_STREAMS])
        gates = torch.stack([logits.sigmoid() for logits in self.linear(bottleneck, up, True)])
        first, *others = (gates * normed).chunk(NUM_STREAMS, 1)
        return sum(others, first) / NUM_STREAMS
