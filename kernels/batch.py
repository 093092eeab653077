"""The tokens of one forward pass."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

PAGE_TOKENS = 64
Record = TypeVar("Record", bound=Any)


@dataclass(frozen=True)
class Batch:
    """The tokens of one forward pass, one a row. A sequence's rows are adjacent and in order. All are int32."""

    positions: Tensor  # [rows]; -1 marks padding, whose results are undefined and which writes no state
    slots: Tensor  # [rows]: whose row it is
    spans: Tensor  # [sequences, 2]: first row and row count; padding has a count of 0
    page_table: Tensor  # [slots, pages]: the cache page of each PAGE_TOKENS positions
    longest: int  # no span has more rows
    # Decode and verify: a row's result must be bit-identical whatever else is in the batch.
    invariant: bool
    tokens: Tensor | None = field(default=None, kw_only=True)  # [rows], where a layer chooses its experts by them


def to_device(record: Record, device: torch.device) -> Record:
    tensors: dict[str, Any] = {k: v.to(device) for k, v in vars(record).items() if isinstance(v, Tensor)}
    return replace(record, **tensors)
