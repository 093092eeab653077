"""Multi-token prediction: one more block in the target's own file, which is split as the target is."""

from dataclasses import replace

import torch
from torch import Tensor

from tandem.workers.drafters.blueprint import Blueprint
from tandem.workers.drafters.chain import ChainDrafter
from tandem.workers.models.architecture import Architecture
from tandem.workers.models.header import Header, Parameter
from tandem.workers.models.loader import Loader


def mtp(target: Architecture) -> Blueprint:
    header, index, width = Header(target.checkpoint), len(target.layers), target.width
    at = f"blk.{index}.nextn."
    if target.read_block is None or not header.has(f"{at}eh_proj.weight"):
        header.refuse("--spec-type draft-mtp needs a model with an MTP block, and this one has none")
    block = target.read_block(index)
    projection = header.parameter(f"{at}eh_proj.weight", width, 2 * width)
    norms = [header.parameter(f"{at}{name}.weight", width) for name in ("enorm", "hnorm")]
    embedding, head = (
        header.optional(f"{at}{name}.weight", *shared.shape, cut=shared.cut) or shared
        for name, shared in (("embed_tokens", target.embedding), ("shared_head_head", target.head))
    )
    final_norm = header.optional(f"{at}shared_head_norm.weight", width) or target.final_norm
    return Blueprint(
        spec_type="draft-mtp",
        architecture=replace(
            target, embedding=embedding, layers=(block,), final_norm=final_norm, head=head, extras=(projection, *norms)
        ),
        build=lambda model, loader, plan: ChainDrafter(
            model, plan, _Wiring(loader, projection, [*norms, block[0].norm], target.epsilon)
        ),
        usual_length=3,
        encoder=projection,
        chained=True,
        sharded=True,
    )


class _Wiring:
    """Its states, and the target's, are taken after the final norm."""

    def __init__(self, loader: Loader, projection: Parameter, norms: list[Parameter], epsilon: float) -> None:
        self.feature_width = projection.shape[0]
        self._kernels, self._projection, self._epsilon = loader.kernels, loader.matrix(projection), epsilon
        self._token_norm, self._state_norm, self._attention_norm = map(loader.vector, norms)

    def encode(self, features: Tensor, invariant: bool) -> Tensor:
        return features.float()

    def join(self, embedded: Tensor, before: Tensor, invariant: bool) -> tuple[Tensor, Tensor]:
        both = torch.cat([self._norm(embedded, self._token_norm), self._norm(before, self._state_norm)], 1)
        residual = self._kernels.linear(both, self._projection, invariant)
        return residual, self._norm(residual, self._attention_norm)

    def carry(self, residual: Tensor, hidden: Tensor) -> Tensor:
        return hidden.float()

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._kernels.add_norm(x, None, weight, self._epsilon)
