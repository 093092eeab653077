"""EAGLE-3: one Llama layer over three of the target's layers."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tandem.kernels.ops.attention.interface import AttentionMask
from tandem.workers.draft_models.spec import DrafterSpec, Ends, read_taps
from tandem.workers.drafters.autoregressive import AutoregressiveDrafter
from tandem.workers.layers.attention import Attention
from tandem.workers.layers.mlp import MLP
from tandem.workers.layers.rope import read_rope
from tandem.workers.models.architecture import Architecture, read_logit_cap
from tandem.workers.models.model import AUX_HIDDEN_SCALE
from tandem.workers.weights.header import Header, WeightSpec
from tandem.workers.weights.loader import WeightLoader

# Most are trained on 2,048 to 4,096 tokens, whatever context their files state, and fail at longer distances.
_USUAL_WINDOW = 2048


def eagle3(header: Header, target: Architecture, window: int | None) -> DrafterSpec:
    if (layers := header.count("block_count")) != 1:
        header.refuse(f"EAGLE-3 drafters of one layer are supported, and this has {layers}")
    depth = len(target.layers)
    (taps, encoder), width = read_taps(header, target, [2, depth // 2, depth - 3]), header.count("embedding_length")
    ends = Ends.read(header, target)
    if window is None:
        window = _trained_reach(header)
    rotary = read_rope(header, adjacent_pairs=header.checkpoint.container == "gguf")
    # No features come before the first token, so its position stays out of sight.
    attention = replace(
        Attention.read(header, 0, rotary, inputs=2 * width), mask=AttentionMask(window, first=1), stores_prompts=True
    )
    norms_features = header.setting("norm_before_fc", False)
    parts = _Parts(
        encoder=encoder,
        feature_norm=header.parameter("enc.output_norm.weight", encoder.shape[1]) if norms_features else None,
        token_norm=attention.norm,
        state_norm=header.parameter("blk.0.attn_norm_2.weight", width),
        norms_residual=bool(header.setting("norm_before_residual", False)),
    )
    extras = [encoder, parts.state_norm, *filter(None, [parts.feature_norm])]
    architecture = ends.around([(attention, MLP.read(header, 0))], extras, header, target)
    return DrafterSpec(
        spec_type="draft-eagle3",
        architecture=replace(architecture, logit_cap=read_logit_cap(header)),
        build=lambda model, loader, plan: AutoregressiveDrafter(
            model, plan, _Adapter(loader, parts, model.epsilon), ends.token_ids
        ),
        default_length=3,
        aux_layers=taps,
        encoder=encoder,
        borrowed=ends.borrowed,
        chained=True,
    )


def _trained_reach(header: Header) -> int:
    if header.setting("attention.sliding_window", 0):
        return header.count("attention.sliding_window")
    return min(_USUAL_WINDOW, header.count("context_length"))


@dataclass(frozen=True)
class _Parts:
    encoder: WeightSpec
    feature_norm: WeightSpec | None
    token_norm: WeightSpec
    state_norm: WeightSpec
    norms_residual: bool


class _Adapter:
    def __init__(self, loader: WeightLoader, parts: _Parts, epsilon: float) -> None:
        self.input_size = parts.encoder.shape[1]
        self._kernels, self._encoder, self._epsilon = loader.kernels, loader.matrix(parts.encoder), epsilon
        self._feature_norm = loader.vector(parts.feature_norm) if parts.feature_norm else None
        self._token_norm, self._state_norm = loader.vector(parts.token_norm), loader.vector(parts.state_norm)
        self._norms_residual = parts.norms_residual

    def encode(self, features: Tensor, invariant: bool) -> Tensor:
        if self._feature_norm is None:
            return self._kernels.linear(features, self._encoder, invariant).div_(AUX_HIDDEN_SCALE)
        return self._kernels.linear(
            self._norm(features.float() / AUX_HIDDEN_SCALE, self._feature_norm), self._encoder, invariant
        )

    def fuse(self, embedded: Tensor, before: Tensor, invariant: bool) -> tuple[Tensor, Tensor]:
        normed = self._norm(before, self._state_norm)
        x = torch.cat([self._norm(embedded, self._token_norm), normed], 1)
        return normed.float() if self._norms_residual else before, x

    def next_state(self, residual: Tensor, hidden: Tensor) -> Tensor:
        return residual

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._kernels.add_rms_norm(x, None, weight, self._epsilon)
