"""A mixture of gated feed-forward experts. Ranks take whole experts, and each of them routes every row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.activation.interface import SILU, Activation
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.moe.check import check_fused_moe, check_routing, check_shared_expert
from tandem.kernels.ops.moe.interface import EXPERT_WIDTH_MULTIPLE, MAX_EXPERTS, LocalExperts
from tandem.placement.schema.footprint import CacheFootprint, ShardAxis
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.layers.mlp import MLP
from tandem.workers.models.architecture import Forward
from tandem.workers.weights.header import Header, WeightSpec
from tandem.workers.weights.loader import WeightLoader


@dataclass(frozen=True)
class ExpertWeights:
    """A layer's experts, however they are chosen."""

    stacks: tuple[WeightSpec, ...]  # gate, up and down; or two, where each expert's up rows follow its gate rows
    scales: tuple[WeightSpec | None, ...]  # of each stack: a factor for each expert
    count: int
    activation: Activation

    @classmethod
    def read(cls, header: Header, layer: int, activation: Activation = SILU) -> "ExpertWeights":
        at, width = f"blk.{layer}.ffn_", header.count("embedding_length")
        count, inner = header.count("expert_count"), header.count("expert_feed_forward_length", layer=layer)
        if count > MAX_EXPERTS:
            header.refuse(f"expert_count is {count}, and at most {MAX_EXPERTS} experts are supported")
        if width % EXPERT_WIDTH_MULTIPLE or inner % EXPERT_WIDTH_MULTIPLE:
            header.refuse(f"an expert's widths must be multiples of {EXPERT_WIDTH_MULTIPLE}, not {width} and {inner}")
        axis = ShardAxis(f"blk.{layer}.experts", count, active=header.count("expert_used_count", layer=layer))
        fused = header.has(f"{at}gate_up_exps.weight")
        shapes = {"gate_up": (2 * inner, width)} if fused else dict.fromkeys(("gate", "up"), (inner, width))
        shapes["down"] = width, inner
        stacks, scales = zip(*(header.stack(f"{at}{name}_exps", axis, *shapes[name]) for name in shapes), strict=True)
        return cls(stacks, scales, count, activation)

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return *self.stacks, *filter(None, self.scales)

    @property
    def width(self) -> int:
        return self.stacks[0].shape[1]

    @property
    def inner(self) -> int:
        return self.stacks[-1].shape[1]

    @property
    def check(self) -> Check:
        types = tuple(self.stacks[i].format.name for i in (0, -2, -1))
        return Check(check_fused_moe, (types, self.width, self.inner, self.activation))

    def load(self, loader: WeightLoader, chosen: int) -> LocalExperts[Any] | None:
        """None where this rank holds no expert."""
        if not (rows := loader.rows(self.stacks[-1])):
            return None
        if len(self.stacks) == 2:
            gate, up = loader.unzipped_matrices(self.stacks[0], self.inner)
        else:
            gate, up = map(loader.matrix, self.stacks[:2])
        scales = [_finite(each, loader.vector(each)) if each else None for each in self.scales]
        held, down = range(rows.start // self.width, rows.stop // self.width), loader.matrix(self.stacks[-1])
        experts = LocalExperts(held, gate, up, down, self.activation, scales[0], scales[-2], scales[-1])
        return loader.kernels.register_experts(experts, chosen)


@dataclass(frozen=True)
class SharedExpert:
    """One more expert, for every row, under a sigmoid gate. It is split by its inner width."""

    feed_forward: MLP
    gate: WeightSpec

    @classmethod
    def read(cls, header: Header, layer: int, norm: str) -> "SharedExpert":
        feed_forward = MLP.read(header, layer, norm, "_shexp", "expert_shared_feed_forward_length")
        return cls(feed_forward, header.vector(f"blk.{layer}.ffn_gate_inp_shexp.weight", *feed_forward.norm.shape))


@dataclass(frozen=True)
class MoE:
    norm: WeightSpec
    router: WeightSpec
    chosen: int
    experts: ExpertWeights
    shared: SharedExpert | None

    @classmethod
    def read(
        cls, header: Header, layer: int, norm: str = "ffn_norm", *, shared: bool = False, activation: Activation = SILU
    ) -> "MoE":
        experts, chosen = ExpertWeights.read(header, layer, activation), header.count("expert_used_count", layer=layer)
        if chosen > experts.count:
            header.refuse(f"expert_used_count is {chosen}, but there are only {experts.count} experts")
        # Gemma's `ffn_gate_inp.scale` is a vector, which weighs the router's input.
        at = f"blk.{layer}.ffn_gate_inp"
        weighs = header.has(f"{at}.scale") and header.shape(f"{at}.scale") == (experts.width,)
        return cls(
            norm=header.parameter(f"blk.{layer}.{norm}.weight", experts.width),
            router=(header.unscaled if weighs else header.parameter)(f"{at}.weight", experts.count, experts.width),
            chosen=chosen,
            experts=experts,
            shared=SharedExpert.read(header, layer, norm) if shared else None,
        )

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        shared = (*self.shared.feed_forward.weights, self.shared.gate) if self.shared else ()
        return tuple(dict.fromkeys((self.norm, self.router, *self.experts.weights, *shared)))

    def checks(self, limits: EngineConfig) -> tuple[Check, ...]:
        routed = Check(check_routing, (self.experts.count, self.chosen)), self.experts.check
        return (*routed, Check(check_shared_expert)) if self.shared else routed

    def scratch_bytes(self, scratch: Scratch) -> int:
        routed = scratch.moe(self.experts.count, self.chosen, self.experts.width, self.experts.inner)
        return routed + (self.shared.feed_forward.scratch_bytes(scratch) if self.shared else 0)

    def caches(self, limits: EngineConfig) -> tuple[CacheFootprint, ...]:
        return ()

    def load(self, loader: WeightLoader) -> Forward | None:
        routed = self.load_routed(loader)
        if not self.shared or not (shared := self.shared.feed_forward.load(loader)):
            return (lambda x, batch: routed(x, x, batch)) if routed else None
        kernels, gate = loader.kernels, loader.vector(self.shared.gate)

        def forward(x: Tensor, batch: Batch) -> Tensor:
            total = routed(x, x, batch) if routed else torch.zeros_like(x, dtype=torch.float32)
            kernels.add_shared_expert(total, shared(x, batch), x, gate)
            return total

        return forward

    def load_routed(self, loader: WeightLoader) -> Callable[[Tensor, Tensor, Batch], Tensor] | None:
        """It takes the experts' input, and the router's."""
        if not (experts := self.experts.load(loader, self.chosen)):
            return None
        kernels, router, chosen = loader.kernels, loader.matrix(self.router), self.chosen

        def forward(x: Tensor, routed_by: Tensor, batch: Batch) -> Tensor:
            # Invariant in prefill too: all ranks must choose alike, and a library's sums may differ between cards.
            routes = kernels.topk_softmax(kernels.linear(routed_by, router, True), chosen, batch.positions)
            return kernels.fused_moe(x, routes, experts, batch.invariant)

        return forward


def _finite(parameter: WeightSpec, scales: Tensor) -> Tensor:
    if not scales.isfinite().all():
        raise CheckpointError(f"the model is damaged: {parameter.name} holds {float(scales[~scales.isfinite()][0])}")
    return scales
