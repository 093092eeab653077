"""Matrices whose columns are stored in another order than their input's, as GPTQ's activation order requires."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.ops.activation.interface import SILU, Activation
from tandem.kernels.ops.matmul.interface import Matrix
from tandem.kernels.ops.moe.interface import LocalExperts, MoEOps
from tandem.kernels.quant.tensor import QuantTensor

# The abstract methods that `super()` names here are the backend's, which follow this class in its bases.
# mypy: disable-error-code="safe-super"


@dataclass(frozen=True)
class _Reordered:
    """A stack of the backend's matrices, each with its `QuantTensor.input_columns` on the device."""

    runs: list[tuple[Any, Tensor | None]]


class ActivationOrder(MoEOps[Matrix]):
    """Applies `QuantTensor.input_columns` for every backend, by gathering the input before the backend's matmul."""

    def matrix(self, parts: Sequence[QuantTensor]) -> Any:
        if all(part.input_columns is None for part in parts):
            return super().matrix(parts)
        starts = [
            i for i, part in enumerate(parts) if not i or not _same(parts[i - 1].input_columns, part.input_columns)
        ]
        runs = []
        for start, stop in zip(starts, [*starts[1:], len(parts)], strict=True):
            runs.append((super().matrix([_as_stored(part) for part in parts[start:stop]]), self._order(parts[start])))
        return _Reordered(runs)

    def gated_matrix(self, gate: QuantTensor, up: QuantTensor, activation: Activation = SILU) -> Any:
        _require_one_order(gate.input_columns, up.input_columns)
        return self._with_order(super().gated_matrix(_as_stored(gate), _as_stored(up), activation), gate)

    def packed(self, matrix: Any) -> Tensor:
        return super().packed(_only_run(matrix)[0])

    def matrix_from_packed(self, packed: Tensor, like: QuantTensor) -> Any:
        return self._with_order(super().matrix_from_packed(packed, _as_stored(like)), like)

    def grouped_matrix(self, weight: QuantTensor, groups: int) -> Any:
        if weight.input_columns is not None:
            raise ValueError("a grouped matrix cannot have an activation order")
        return super().grouped_matrix(weight, groups)

    def embed(self, table: Any, tokens: Tensor, first: int) -> Tensor:
        if isinstance(table, _Reordered):
            raise ValueError("an embedding cannot have an activation order")
        return super().embed(table, tokens, first)

    def linear(self, x: Tensor, weight: Any, invariant: bool) -> Tensor:
        if not isinstance(weight, _Reordered):
            return super().linear(x, weight, invariant)
        outputs = []
        for matrix, order in weight.runs:
            outputs.append(super().linear(_gathered(x, order), matrix, invariant))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def gated_linear(self, x: Tensor, weight: Any, invariant: bool) -> Tensor:
        matrix, order = _only_run(weight)
        return super().gated_linear(_gathered(x, order), matrix, invariant)

    def register_experts(self, experts: LocalExperts[Any], top_k: int) -> LocalExperts[Matrix]:
        (gate, order), (up, up_order) = _only_run(experts.gate), _only_run(experts.up)
        _require_one_order(order, up_order)
        if isinstance(experts.down, _Reordered):
            raise ValueError("the activation order of the experts' down must be folded into the rows of gate and up")
        if order is not None:
            experts = replace(experts, gate=gate, up=up, input_columns=order.view(len(experts.local), -1))
        return super().register_experts(experts, top_k)

    def _order(self, part: QuantTensor) -> Tensor | None:
        return None if part.input_columns is None else part.input_columns.to(self.device, torch.int32).contiguous()

    def _with_order(self, matrix: Matrix, like: QuantTensor) -> Any:
        return matrix if like.input_columns is None else _Reordered([(matrix, self._order(like))])


def _only_run(matrix: Any) -> tuple[Any, Tensor | None]:
    (run,) = matrix.runs if isinstance(matrix, _Reordered) else [(matrix, None)]
    return run


def _as_stored(part: QuantTensor) -> QuantTensor:
    return replace(part, input_columns=None)


def _gathered(x: Tensor, order: Tensor | None) -> Tensor:
    return x if order is None else x.index_select(1, order)


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else first.equal(second)


def _require_one_order(gate: Tensor | None, up: Tensor | None) -> None:
    if not _same(gate, up):
        raise ValueError("gate and up must have the same activation order")
