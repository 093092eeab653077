"""DeepSeek-V4's mixture: experts chosen by score or by token, beside a shared one that has no gate."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.activation.interface import SILU, Activation
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.moe.check import check_scored_routing
from tandem.kernels.ops.moe.interface import ScoredRouting
from tandem.placement.schema.footprint import CacheFootprint
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.layers.mlp import MLP
from tandem.workers.layers.moe import MoE
from tandem.workers.models.architecture import Forward, Loaded
from tandem.workers.weights.header import Header, TableSpec, WeightSpec
from tandem.workers.weights.loader import WeightLoader

_SQRT_SOFTPLUS = 4  # as `expert_gating_func` names it


@dataclass(frozen=True)
class DeepSeekMoE:
    routed: MoE
    chooser: WeightSpec  # the biases of `ScoredRouting`, or its table
    total: float
    shared: MLP

    @classmethod
    def read(cls, header: Header, layer: int, by_token: bool = False) -> "DeepSeekMoE":
        if (rule := header.setting("expert_gating_func", _SQRT_SOFTPLUS)) != _SQRT_SOFTPLUS:
            header.refuse(f"expert_gating_func is {rule!r:.40}, and only {_SQRT_SOFTPLUS} (sqrt-softplus) is supported")
        if not header.setting("expert_weights_norm", True):
            header.refuse("expert_weights_norm is false, which is not supported")
        if (count := header.count("expert_shared_count", 1)) != 1:
            header.refuse(f"expert_shared_count is {count}, and only 1 is supported")
        at, limits = f"blk.{layer}.", header.setting("swiglu_clamp_exp")
        routed = MoE.read(header, layer, activation=_clamped(header, "swiglu_clamp_exp", limits, layer))
        header.set_aside(f"{at}exp_probs_b_vl.")  # for images
        chooser: WeightSpec
        if by_token:
            header.set_aside(f"{at}exp_probs_b.")
            vocabulary = header.shape("token_embd.weight")[0]
            chooser = header.integers(f"{at}ffn_gate_tid2eid.weight", vocabulary, routed.chosen)
        else:
            chooser = header.parameter(f"{at}exp_probs_b.bias", routed.experts.count)
        shared = MLP.read(header, layer, suffix="_shexp", key="expert_feed_forward_length")
        shared = replace(shared, activation=_clamped(header, "swiglu_clamp_shexp", limits, layer))
        return cls(routed, chooser, header.number("expert_weights_scale"), shared)

    @property
    def norm(self) -> WeightSpec:
        return self.routed.norm

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return tuple(dict.fromkeys((*self.routed.weights, self.chooser, *self.shared.weights)))

    def checks(self, limits: EngineConfig) -> tuple[Check, ...]:
        return self.routed.experts.check, Check(check_scored_routing, (self.routed.experts.count, self.routed.chosen))

    def scratch_bytes(self, scratch: Scratch) -> int:
        return self.routed.scratch_bytes(scratch) + self.shared.scratch_bytes(scratch)

    def caches(self, limits: EngineConfig) -> tuple[CacheFootprint, ...]:
        return ()

    def load(self, loader: WeightLoader) -> Loaded:
        return Loaded(loader.vector(self.norm), (self._load_shared(loader), self._load_routed(loader)))

    def _load_shared(self, loader: WeightLoader) -> Forward | None:
        if not loader.rows(self.shared.gate):
            return None
        kernels, activation = loader.kernels, self.shared.activation
        both, project = loader.matrix(self.shared.gate, self.shared.up), loader.projection(self.shared.down)

        def forward(x: Tensor, batch: Batch) -> Tensor:
            return project(kernels.act_and_mul(kernels.linear(x, both, batch.invariant), activation), batch.invariant)

        return forward

    def _load_routed(self, loader: WeightLoader) -> Forward | None:
        if not (experts := self.routed.experts.load(loader, self.routed.chosen)):
            return None
        kernels, router, scoring = loader.kernels, loader.matrix(self.routed.router), self._load_scoring(loader)

        def forward(x: Tensor, batch: Batch) -> Tensor:
            # Invariant in prefill too, so that all ranks choose alike.
            routes = kernels.topk_sqrt_softplus(kernels.linear(x, router, True), scoring, batch)
            return kernels.fused_moe(x, routes, experts, batch.invariant)

        return forward

    def _load_scoring(self, loader: WeightLoader) -> ScoredRouting:
        if not isinstance(self.chooser, TableSpec):
            return ScoredRouting(self.routed.chosen, self.total, biases=loader.vector(self.chooser))
        table, count = loader.table(self.chooser).view(torch.int32), self.routed.experts.count
        if len(strays := table[(table < 0) | (table >= count)]):
            raise CheckpointError(f"the model is damaged: {self.chooser.name} names expert {int(strays[0])} of {count}")
        return ScoredRouting(self.routed.chosen, self.total, table=table)


def _clamped(header: Header, key: str, default: object, layer: int) -> Activation:
    """A limit of 0 means none."""
    limit = header.setting(key, default)
    limit = limit[layer] if isinstance(limit, list) and layer < len(limit) else limit
    if not isinstance(limit, int | float) or not limit >= 0:
        header.refuse(f"{key} must give layer {layer} a limit that is not negative, not {limit!r:.40}")
    return SILU._replace(limit=float(limit) or math.inf)
