"""EAGLE-3: one Llama layer that reads the hidden states of three of the target's layers."""

from dataclasses import replace

import torch
from torch import Tensor

from tandem.kernels.ops.attention.interface import AttentionMask
from tandem.workers.draft_models.spec import DrafterSpec, VocabWeights, read_aux_layers
from tandem.workers.drafters.autoregressive import AutoregressiveDrafter
from tandem.workers.layers.attention import Attention
from tandem.workers.layers.mlp import MLP
from tandem.workers.layers.rope import read_rope
from tandem.workers.models.architecture import Architecture, read_logit_cap
from tandem.workers.models.model import AUX_HIDDEN_SCALE
from tandem.workers.weights.header import Header
from tandem.workers.weights.loader import WeightLoader

# Most EAGLE-3 drafters are trained on 2,048 to 4,096 tokens, whatever context their files state, and fail at longer
# distances.
_DEFAULT_WINDOW = 2048


def eagle3(header: Header, target: Architecture, window: int | None) -> DrafterSpec:
    if (layers := header.count("block_count")) != 1:
        header.refuse(f"EAGLE-3 drafters of one layer are supported, and this has {layers}")
    depth = len(target.layers)
    (aux_layers, encoder), hidden_size = read_aux_layers(header, target, [2, depth // 2, depth - 3]), header.hidden_size
    vocab = VocabWeights.read(header, target)
    if window is None:
        window = _trained_window(header)
    rope = read_rope(header, interleaved=header.checkpoint.container == "gguf")
    # No hidden state precedes the first token, so position 0 is masked out.
    attention = replace(
        Attention.read(header, 0, rope, input_size=2 * hidden_size),
        mask=AttentionMask(window, first=1),
        prefill_only_stores=True,
    )
    extras = [encoder, header.weight("blk.0.attn_norm_2.weight", hidden_size)]
    if header.setting("norm_before_fc", False):
        extras.append(header.weight("enc.output_norm.weight", encoder.shape[1]))
    norm_before_residual = bool(header.setting("norm_before_residual", False))
    architecture = vocab.architecture([(attention, MLP.read(header, 0))], extras, header, target)
    return DrafterSpec(
        spec_type="draft-eagle3",
        architecture=replace(architecture, logit_cap=read_logit_cap(header)),
        build=lambda model, loader, plan: AutoregressiveDrafter(
            model, plan, _Adapter(loader, architecture, norm_before_residual), vocab.token_ids
        ),
        default_length=3,
        aux_layers=aux_layers,
        encoder=encoder,
        borrowed=vocab.borrowed,
        autoregressive=True,
    )


def _trained_window(header: Header) -> int:
    if header.setting("attention.sliding_window", 0):
        return header.count("attention.sliding_window")
    return min(_DEFAULT_WINDOW, header.count("context_length"))


class _Adapter:
    """Makes the layer's input from a token's embedding and the previous position's state."""

    def __init__(self, loader: WeightLoader, architecture: Architecture, norm_before_residual: bool) -> None:
        encoder, state_norm, *input_norm = architecture.extras
        self.input_size, self._norm_before_residual = encoder.shape[1], norm_before_residual
        self._kernels, self._encoder, self._epsilon = loader.kernels, loader.matrix(encoder), architecture.epsilon
        self._input_norm = loader.vector(*input_norm) if input_norm else None
        self._token_norm, self._state_norm = loader.vector(architecture.sublayers[0].norm), loader.vector(state_norm)

    def encode(self, hidden_states: Tensor, invariant: bool) -> Tensor:
        if self._input_norm is None:
            return self._kernels.linear(hidden_states, self._encoder, invariant).div_(AUX_HIDDEN_SCALE)
        normed = self._norm(hidden_states.float() / AUX_HIDDEN_SCALE, self._input_norm)
        return self._kernels.linear(normed, self._encoder, invariant)

    def fuse(self, embedded: Tensor, previous: Tensor, invariant: bool) -> tuple[Tensor, Tensor]:
        normed = self._norm(previous, self._state_norm)
        x = torch.cat([self._norm(embedded, self._token_norm), normed], 1)
        return normed.float() if self._norm_before_residual else previous, x

    def next_state(self, residual: Tensor, hidden: Tensor) -> Tensor:
        return residual

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._kernels.add_rms_norm(x, None, weight, self._epsilon)
