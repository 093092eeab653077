"""Gemma 4, dense or MoE. It mixes sliding-window and global attention, and norms each sublayer's input and output.

E2B and E4B also have per-layer embeddings, and their last layers read the KV caches of earlier ones.
"""

from dataclasses import replace

from tandem.kernels.ops.activation.interface import TANH_GELU
from tandem.kernels.ops.attention.interface import AttentionMask, ValueMode
from tandem.workers.layers.attention import Attention
from tandem.workers.layers.base import Sublayer
from tandem.workers.layers.mlp import MLP
from tandem.workers.layers.moe import MoE
from tandem.workers.layers.per_layer_embedding import PerLayerEmbedding, PerLayerInput
from tandem.workers.layers.post_norm import ParallelMoE, PostNorm
from tandem.workers.layers.rope import read_rope
from tandem.workers.layers.shared_kv_attention import SharedKVAttention
from tandem.workers.models.architecture import Architecture, Family, Layer, decoder, read_logit_cap, read_windows
from tandem.workers.models.known_keys import GQA_KEYS, MOE_KEYS, Keys
from tandem.workers.weights.header import Header, WeightSpec

GEMMA4_LAYER_KEYS = GQA_KEYS + Keys(
    """feed_forward_length attention.sliding_window attention.sliding_window_pattern attention.key_length_swa
    attention.value_length_swa rope.dimension_count_swa rope.freq_base_swa""",
    neutral={"hidden_activation": ("gelu_pytorch_tanh",), "embedding_scale": (0,)},
)
_PER_LAYER_KEY = "embedding_length_per_layer_input"
_MODEL_KEYS = Keys(f"final_logit_softcapping attention.shared_kv_layers {_PER_LAYER_KEY}")


def gemma4(header: Header) -> Architecture:
    windows = read_windows(header)
    ropes = {sliding: read_rope(header, False, sliding) for sliding in (False, True)}
    sources = _kv_sources(header, windows)
    attentions: list[Attention] = []

    def read_layer(i: int) -> Layer:
        rope, mask = ropes[windows[i] > 0], AttentionMask(windows[i])
        if i in sources:
            header.ignore(*(f"blk.{i}.attn_{name}." for name in ("k", "v", "k_norm")))  # Google's files hold them.
            return gemma_layer(header, i, SharedKVAttention.read(header, i, rope, attentions[sources[i]], mask))
        value_mode: ValueMode = "normed" if header.has(f"blk.{i}.attn_v.weight") else "normed keys"
        attention = Attention.read(header, i, rope, qk_norm=True, value_mode=value_mode)
        attentions.append(replace(attention, mask=mask, scale=1.0, is_shared=i in sources.values()))
        return gemma_layer(header, i, attentions[i])

    return replace(
        decoder(header, read_layer),
        embedding_scale=header.hidden_size**0.5,
        logit_cap=read_logit_cap(header),
        per_layer_embedding=PerLayerEmbedding.read(header) if header.setting(_PER_LAYER_KEY, 0) else None,
        shared_kv_layers=len(sources),
    )


def _kv_sources(header: Header, windows: list[int]) -> dict[int, int]:
    """Map each layer that stores no keys or values to the last layer of its kind that does."""
    key = "attention.shared_kv_layers"
    first = max(len(windows) - header.count(key), 0) if header.setting(key, 0) else len(windows)
    last_of_kind = {window: layer for layer, window in enumerate(windows[:first])}
    if not set(windows) <= set(last_of_kind):
        header.refuse(f"{key} is {header.count(key)}, which leaves some layers no earlier layer of their kind to read")
    return {layer: last_of_kind[windows[layer]] for layer in range(first, len(windows))}


def gemma_layer(header: Header, layer: int, attention: Sublayer) -> Layer:
    """Return a layer made of the given attention, the file's MLP, MoE and per-layer input, and their post-norms."""
    at, parallel = f"blk.{layer}.", None

    def norm(name: str) -> WeightSpec:
        return header.weight(f"{at}{name}.weight", header.hidden_size)

    if header.has(f"{at}ffn_gate_inp.weight"):
        parallel = ParallelMoE(
            moe=MoE.read(header, layer, "pre_ffw_norm_2", activation=TANH_GELU),
            router_norm=header.unscaled(f"{at}ffn_gate_inp.scale", header.hidden_size),
            output_norms=(norm("post_ffw_norm_1"), norm("post_ffw_norm_2")),
        )
    mlp = replace(MLP.read(header, layer), activation=TANH_GELU)
    first, scale = (
        PostNorm(attention, norm("post_attention_norm")),
        header.optional(f"{at}layer_output_scale.weight", 1),
    )
    if header.setting(_PER_LAYER_KEY, 0):
        return first, PostNorm(mlp, norm("post_ffw_norm"), None, parallel), PerLayerInput.read(header, layer, scale)
    return first, PostNorm(mlp, norm("post_ffw_norm"), scale, parallel)


GEMMA4 = Family("gemma4", gemma4, GEMMA4_LAYER_KEYS + MOE_KEYS + _MODEL_KEYS)
