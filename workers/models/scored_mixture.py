"""DeepSeek-V4's mixture: experts chosen by score or by token, beside a shared one that has no gate."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tandem.kernels.check import Check
from tandem.kernels.check_streams import check_scoring
from tandem.kernels.interface import SILU, Activation, Batch, Scoring
from tandem.kernels.scratch import Scratch
from tandem.placement.footprint import Cache
from tandem.placement.plan import Limits
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.models.architecture import Forward, Loaded
from tandem.workers.models.experts import Mixture
from tandem.workers.models.feed_forward import FeedForward
from tandem.workers.models.header import Header, Parameter, Table
from tandem.workers.models.loader import Loader

_SQRT_SOFTPLUS = 4  # as `expert_gating_func` names it


@dataclass(frozen=True)
class ScoredMixture:
    routed: Mixture
    chooser: Parameter  # the biases of `Scoring`, or its table
    total: float
    shared: FeedForward

    @classmethod
    def read(cls, header: Header, layer: int, by_token: bool = False) -> "ScoredMixture":
        if (rule := header.setting("expert_gating_func", _SQRT_SOFTPLUS)) != _SQRT_SOFTPLUS:
            header.refuse(f"expert_gating_func is {rule!r:.40}, and only {_SQRT_SOFTPLUS} (sqrt-softplus) is supported")
        if not header.setting("expert_weights_norm", True):
            header.refuse("expert_weights_norm is false, which is not supported")
        if (count := header.count("expert_shared_count", 1)) != 1:
            header.refuse(f"expert_shared_count is {count}, and only 1 is supported")
        at, limits = f"blk.{layer}.", header.setting("swiglu_clamp_exp")
        routed = Mixture.read(header, layer, activation=_clamped(header, "swiglu_clamp_exp", limits, layer))
        header.set_aside(f"{at}exp_probs_b_vl.")  # for images
        chooser: Parameter
        if by_token:
            header.set_aside(f"{at}exp_probs_b.")
            vocabulary = header.shape("token_embd.weight")[0]
            chooser = header.integers(f"{at}ffn_gate_tid2eid.weight", vocabulary, routed.chosen)
        else:
            chooser = header.parameter(f"{at}exp_probs_b.bias", routed.experts.count)
        shared = FeedForward.read(header, layer, suffix="_shexp", key="expert_feed_forward_length")
        shared = replace(shared, activation=_clamped(header, "swiglu_clamp_shexp", limits, layer))
        return cls(routed, chooser, header.number("expert_weights_scale"), shared)

    @property
    def norm(self) -> Parameter:
        return self.routed.norm

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(dict.fromkeys((*self.routed.parameters, self.chooser, *self.shared.parameters)))

    def checks(self, limits: Limits) -> tuple[Check, ...]:
        return self.routed.experts.check, Check(check_scoring, (self.routed.experts.count, self.routed.chosen))

    def scratch_bytes(self, scratch: Scratch) -> int:
        return self.routed.scratch_bytes(scratch) + self.shared.scratch_bytes(scratch)

    def caches(self, limits: Limits) -> tuple[Cache, ...]:
        return ()

    def load(self, loader: Loader) -> Loaded:
        return Loaded(loader.vector(self.norm), (self._load_shared(loader), self._load_routed(loader)))

    def _load_shared(self, loader: Loader) -> Forward | None:
        if not loader.rows(self.shared.gate):
            return None
        kernels, activation = loader.kernels, self.shared.activation
        both, project = loader.matrix(self.shared.gate, self.shared.up), loader.projection(self.shared.down)

        def forward(x: Tensor, batch: Batch) -> Tensor:
            return project(kernels.activate(kernels.linear(x, both, batch.invariant), activation), batch.invariant)

        return forward

    def _load_routed(self, loader: Loader) -> Forward | None:
        if not (experts := self.routed.experts.load(loader, self.routed.chosen)):
            return None
        kernels, router, scoring = loader.kernels, loader.matrix(self.routed.router), self._load_scoring(loader)

        def forward(x: Tensor, batch: Batch) -> Tensor:
            # Invariant in prefill too, so that all ranks choose alike.
            routes = kernels.route_by_scores(kernels.linear(x, router, True), scoring, batch)
            return kernels.mix_experts(x, routes, experts, batch.invariant)

        return forward

    def _load_scoring(self, loader: Loader) -> Scoring:
        if not isinstance(self.chooser, Table):
            return Scoring(self.routed.chosen, self.total, biases=loader.vector(self.chooser))
        table, count = loader.table(self.chooser).view(torch.int32), self.routed.experts.count
        if len(strays := table[(table < 0) | (table >= count)]):
            raise CheckpointError(f"the model is damaged: {self.chooser.name} names expert {int(strays[0])} of {count}")
        return Scoring(self.routed.chosen, self.total, table=table)


def _clamped(header: Header, key: str, default: object, layer: int) -> Activation:
    """A limit of 0 means none."""
    limit = header.setting(key, default)
    limit = limit[layer] if isinstance(limit, list) and layer < len(limit) else limit
    if not isinstance(limit, int | float) or not limit >= 0:
        header.refuse(f"{key} must give layer {layer} a limit that is not negative, not {limit!r:.40}")
    return SILU._replace(limit=float(limit) or math.inf)
