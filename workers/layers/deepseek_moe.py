"""DeepSeek-V4's MoE. It routes by sqrt-softplus scores or by token id, and has an ungated shared expert."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.backends.interface import Kernels
from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.activation.interface import SILU, Activation
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.moe.check import check_scored_routing
from tandem.kernels.ops.moe.interface import LocalExperts, ScoredRouting
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.base import LoadedSublayer, Module, RowParallelLinear, Sublayer
from tandem.workers.layers.mlp import MLP
from tandem.workers.layers.moe import MoE
from tandem.workers.weights.header import Header, TableSpec, WeightSpec
from tandem.workers.weights.loader import WeightLoader

_SQRT_SOFTPLUS = 4  # This is its number in the GGUF key `expert_gating_func`.


@dataclass(frozen=True)
class DeepSeekMoE(Sublayer):
    norm: WeightSpec
    routed: MoE
    routing: WeightSpec  # It is the bias of the scores or, under hash routing, the table of each token's experts.
    routed_scale: float
    shared: MLP

    @classmethod
    def read(cls, header: Header, layer: int, hash_routing: bool = False) -> "DeepSeekMoE":
        if (rule := header.setting("expert_gating_func", _SQRT_SOFTPLUS)) != _SQRT_SOFTPLUS:
            header.refuse(f"expert_gating_func is {rule!r:.40}, and only {_SQRT_SOFTPLUS} (sqrt-softplus) is supported")
        if not header.setting("expert_weights_norm", True):
            header.refuse("expert_weights_norm is false, which is not supported")
        if (count := header.count("expert_shared_count", 1)) != 1:
            header.refuse(f"expert_shared_count is {count}, and only 1 is supported")
        at, limits = f"blk.{layer}.", header.setting("swiglu_clamp_exp")
        routed = MoE.read(header, layer, activation=_clamped_silu(header, "swiglu_clamp_exp", limits, layer))
        header.ignore(f"{at}exp_probs_b_vl.")  # This bias applies only to image tokens.
        routing: WeightSpec
        if hash_routing:
            header.ignore(f"{at}exp_probs_b.")
            vocab_size = header.shape("token_embd.weight")[0]
            routing = header.int_table(f"{at}ffn_gate_tid2eid.weight", vocab_size, routed.top_k)
        else:
            routing = header.weight(f"{at}exp_probs_b.bias", routed.experts.count)
        shared = MLP.read(header, layer, suffix="_shexp", key="expert_feed_forward_length")
        shared = replace(shared, activation=_clamped_silu(header, "swiglu_clamp_shexp", limits, layer))
        return cls(routed.norm, routed, routing, header.number("expert_weights_scale"), shared)

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return tuple(dict.fromkeys((*self.routed.weights, self.routing, *self.shared.weights)))

    def checks(self, config: EngineConfig) -> tuple[Check, ...]:
        return self.routed.experts.check, Check(check_scored_routing, (self.routed.experts.count, self.routed.top_k))

    def scratch_bytes(self, scratch: Scratch) -> int:
        return self.routed.scratch_bytes(scratch) + self.shared.scratch_bytes(scratch)

    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        modules: list[Module] = [ClampedMLP(self.shared, loader)] if loader.rows(self.shared.gate_proj) else []
        if experts := self.routed.experts.load(loader, self.routed.top_k):
            router = loader.matrix(self.routed.router)
            modules.append(LoadedDeepSeekMoE(loader.kernels, router, self._load_routing(loader), experts))
        return LoadedSublayer(loader.vector(self.norm), tuple(modules) or (None,))

    def _load_routing(self, loader: WeightLoader) -> ScoredRouting:
        if not isinstance(self.routing, TableSpec):
            return ScoredRouting(self.routed.top_k, self.routed_scale, biases=loader.vector(self.routing))
        table, count = loader.table(self.routing).view(torch.int32), self.routed.experts.count
        if len(wrong := table[(table < 0) | (table >= count)]):
            raise CheckpointError(f"the model is damaged: {self.routing.name} names expert {int(wrong[0])} of {count}")
        return ScoredRouting(self.routed.top_k, self.routed_scale, table=table)


class ClampedMLP(Module):
    """An MLP whose activation is a kernel of its own, because the fused gated matmul cannot clamp."""

    def __init__(self, spec: MLP, loader: WeightLoader) -> None:
        self.kernels, self.activation = loader.kernels, spec.activation
        self.gate_up_proj = loader.matrix(spec.gate_proj, spec.up_proj)
        self.down_proj = RowParallelLinear(spec.down_proj, loader)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.kernels.act_and_mul(self.kernels.linear(x, self.gate_up_proj, batch.invariant), self.activation)
        return self.down_proj(x, batch.invariant)


@dataclass(frozen=True)
class LoadedDeepSeekMoE(Module):
    kernels: Kernels[Any]
    router: Any
    routing: ScoredRouting
    experts: LocalExperts[Any]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        # The router is batch-invariant in prefill too, so that all ranks choose the same experts.
        routes = self.kernels.topk_sqrt_softplus(self.kernels.linear(x, self.router, True), self.routing, batch)
        return self.kernels.fused_moe(x, routes, self.experts, batch.invariant)


def _clamped_silu(header: Header, key: str, default: object, layer: int) -> Activation:
    """Return the layer's activation. A limit of 0 in the file means that nothing is clamped."""
    limit = header.setting(key, default)
    limit = limit[layer] if isinstance(limit, list) and layer < len(limit) else limit
    if not isinstance(limit, int | float) or not limit >= 0:
        header.refuse(f"{key} must give layer {layer} a limit that is not negative, not {limit!r:.40}")
    return SILU._replace(limit=float(limit) or math.inf)
