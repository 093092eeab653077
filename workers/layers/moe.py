"""A mixture of experts (MoE) with softmax routing. Each rank holds whole experts and routes every token."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.backends.interface import Kernels
from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.activation.interface import SILU, Activation
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.moe.check import check_fused_moe, check_routing, check_shared_expert
from tandem.kernels.ops.moe.interface import EXPERT_WIDTH_MULTIPLE, MAX_EXPERTS, LocalExperts
from tandem.placement.schema.footprint import ShardAxis
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.base import LoadedSublayer, Module, Sublayer
from tandem.workers.layers.mlp import MLP, LoadedMLP
from tandem.workers.weights.header import Header, WeightSpec
from tandem.workers.weights.loader import WeightLoader


@dataclass(frozen=True)
class RoutedExperts:
    """The weights of a layer's experts, whatever the routing rule."""

    # These are gate, up and down, or else gate_up and down, where each expert's up rows follow its gate rows.
    stacks: tuple[WeightSpec, ...]
    scales: tuple[WeightSpec | None, ...]  # Each stack may have one factor for each expert.
    count: int
    activation: Activation

    @classmethod
    def read(cls, header: Header, layer: int, activation: Activation = SILU) -> "RoutedExperts":
        at, hidden = f"blk.{layer}.ffn_", header.hidden_size
        count, inner = header.count("expert_count"), header.count("expert_feed_forward_length", layer=layer)
        if count > MAX_EXPERTS:
            header.refuse(f"expert_count is {count}, and at most {MAX_EXPERTS} experts are supported")
        if hidden % EXPERT_WIDTH_MULTIPLE or inner % EXPERT_WIDTH_MULTIPLE:
            header.refuse(f"an expert's widths must be multiples of {EXPERT_WIDTH_MULTIPLE}, not {hidden} and {inner}")
        axis = ShardAxis(f"blk.{layer}.experts", count, active=header.count("expert_used_count", layer=layer))
        fused = header.has(f"{at}gate_up_exps.weight")
        shapes = {"gate_up": (2 * inner, hidden)} if fused else dict.fromkeys(("gate", "up"), (inner, hidden))
        shapes["down"] = hidden, inner
        stacks, scales = zip(*(header.stack(f"{at}{name}_exps", axis, *shapes[name]) for name in shapes), strict=True)
        return cls(stacks, scales, count, activation)

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return *self.stacks, *filter(None, self.scales)

    @property
    def hidden_size(self) -> int:
        return self.stacks[0].shape[1]

    @property
    def intermediate_size(self) -> int:
        return self.stacks[-1].shape[1]

    @property
    def check(self) -> Check:
        types = tuple(self.stacks[i].format.name for i in (0, -2, -1))
        return Check(check_fused_moe, (types, self.hidden_size, self.intermediate_size, self.activation))

    def load(self, loader: WeightLoader, top_k: int) -> LocalExperts[Any] | None:
        """Return this rank's experts, or None if it holds none."""
        if not (rows := loader.rows(self.stacks[-1])):
            return None
        if len(self.stacks) == 2:
            gate, up = loader.deinterleave(self.stacks[0], self.intermediate_size)
        else:
            gate, up = map(loader.matrix, self.stacks[:2])
        scales = [_finite(each, loader.vector(each)) if each else None for each in self.scales]
        held = range(rows.start // self.hidden_size, rows.stop // self.hidden_size)
        down = loader.matrix(self.stacks[-1])
        experts = LocalExperts(held, gate, up, down, self.activation, scales[0], scales[-2], scales[-1])
        return loader.kernels.register_experts(experts, top_k)


@dataclass(frozen=True)
class MoE(Sublayer):
    norm: WeightSpec
    router: WeightSpec
    top_k: int
    experts: RoutedExperts
    shared: MLP | None = None  # This expert takes every token, and is sharded by its intermediate size.
    shared_gate: WeightSpec | None = None  # The shared expert's output is multiplied by sigmoid(x @ shared_gate).

    @classmethod
    def read(
        cls, header: Header, layer: int, norm: str = "ffn_norm", *, shared: bool = False, activation: Activation = SILU
    ) -> "MoE":
        experts, top_k = RoutedExperts.read(header, layer, activation), header.count("expert_used_count", layer=layer)
        if top_k > experts.count:
            header.refuse(f"expert_used_count is {top_k}, but there are only {experts.count} experts")
        # Gemma's `ffn_gate_inp.scale` is the weight of a norm, and is no quantisation scale of the router.
        at, hidden_size = f"blk.{layer}.ffn_gate_inp", header.hidden_size
        has_norm = header.has(f"{at}.scale") and header.shape(f"{at}.scale") == (hidden_size,)
        return cls(
            norm=header.weight(f"blk.{layer}.{norm}.weight", hidden_size),
            router=(header.unscaled if has_norm else header.weight)(f"{at}.weight", experts.count, hidden_size),
            top_k=top_k,
            experts=experts,
            shared=MLP.read(header, layer, norm, "_shexp", "expert_shared_feed_forward_length") if shared else None,
            shared_gate=header.vector(f"{at}_shexp.weight", hidden_size) if shared else None,
        )

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        shared = (*self.shared.weights, self.shared_gate) if self.shared and self.shared_gate else ()
        return tuple(dict.fromkeys((self.norm, self.router, *self.experts.weights, *shared)))

    def checks(self, config: EngineConfig) -> tuple[Check, ...]:
        routed = Check(check_routing, (self.experts.count, self.top_k)), self.experts.check
        return (*routed, Check(check_shared_expert)) if self.shared else routed

    def scratch_bytes(self, scratch: Scratch) -> int:
        routed = scratch.moe(self.experts.count, self.top_k, self.experts.hidden_size, self.experts.intermediate_size)
        return routed + (self.shared.scratch_bytes(scratch) if self.shared else 0)

    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        module: Module | None = self.load_routed(loader)
        if self.shared and self.shared_gate and loader.rows(self.shared.gate_proj):
            module = WithSharedExpert(module, LoadedMLP(self.shared, loader), loader.vector(self.shared_gate))
        return LoadedSublayer(loader.vector(self.norm), (module,))

    def load_routed(self, loader: WeightLoader) -> "LoadedMoE | None":
        """Return the router and this rank's routed experts, or None if it holds none."""
        experts = self.experts.load(loader, self.top_k)
        return LoadedMoE(loader.kernels, loader.matrix(self.router), self.top_k, experts) if experts else None


@dataclass(frozen=True)
class LoadedMoE(Module):
    kernels: Kernels[Any]
    router: Any
    top_k: int
    experts: LocalExperts[Any]

    def __call__(self, x: Tensor, batch: Batch, router_input: Tensor | None = None) -> Tensor:
        kernels, router_input = self.kernels, x if router_input is None else router_input
        # The router is batch-invariant in prefill too. All ranks must choose the same experts, and cuBLAS may round
        # differently on different GPUs.
        routes = kernels.topk_softmax(kernels.linear(router_input, self.router, True), self.top_k, batch.positions)
        return kernels.fused_moe(x, routes, self.experts, batch.invariant)


@dataclass(frozen=True)
class WithSharedExpert(Module):
    routed: Module | None
    shared: LoadedMLP
    shared_gate: Tensor

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        total = self.routed(x, batch) if self.routed else torch.zeros_like(x, dtype=torch.float32)
        self.shared.kernels.add_shared_expert(total, self.shared(x, batch), x, self.shared_gate)
        return total


def _finite(spec: WeightSpec, scales: Tensor) -> Tensor:
    if not scales.isfinite().all():
        raise CheckpointError(f"the model is damaged: {spec.name} holds {float(scales[~scales.isfinite()][0])}")
    return scales
