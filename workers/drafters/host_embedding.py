"""A block drafter's copy of the target's embedding, which stays in host memory."""

from dataclasses import replace

import torch
from torch import Tensor

from tandem.kernels.quant.tensor import QuantTensor
from tandem.workers.runner.transfers import upload


class HostEmbedding:
    """A block is one known token followed by masks, so the device needs only one row for each sequence."""

    def __init__(self, table: QuantTensor, mask_token: int, slots: int, device: torch.device) -> None:
        self._table = table
        self._mask = self._rows([mask_token]).to(device)
        self._firsts = self._mask.repeat(slots, 1)

    def prepare(self, first_tokens: list[int]) -> None:
        """Upload the embedding of each block's first token."""
        upload(self._rows(first_tokens).numpy(), self._firsts[: len(first_tokens)])

    def blocks(self, count: int, block_size: int) -> Tensor:
        """Return the embeddings of `count` blocks. A CUDA graph may capture this."""
        masks = self._mask.expand(count, block_size - 1, -1)
        return torch.cat([self._firsts[:count, None], masks], 1).flatten(0, 1)

    def _rows(self, tokens: list[int]) -> Tensor:
        return replace(self._table, data=self._table.data[tokens]).dequantise()
