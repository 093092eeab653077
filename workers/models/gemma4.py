"""Gemma 4, dense or MoE. It mixes sliding-window and global attention, and norms each sublayer's input and output."""

from dataclasses import replace

from tandem.kernels.ops.activation.interface import TANH_GELU
from tandem.kernels.ops.attention.interface import AttentionMask, ValueMode
from tandem.workers.layers.attention import Attention
from tandem.workers.layers.base import Sublayer
from tandem.workers.layers.mlp import MLP
from tandem.workers.layers.moe import MoE
from tandem.workers.layers.post_norm import ParallelMoE, PostNorm
from tandem.workers.layers.rope import read_rope
from tandem.workers.models.architecture import Architecture, Family, Layer, decoder, read_logit_cap
from tandem.workers.models.known_keys import GQA_KEYS, MOE_KEYS, Keys
from tandem.workers.weights.header import Header, WeightSpec

GEMMA4_LAYER_KEYS = GQA_KEYS + Keys(
    """feed_forward_length attention.sliding_window attention.sliding_window_pattern attention.key_length_swa
    attention.value_length_swa rope.dimension_count_swa rope.freq_base_swa""",
    neutral={"hidden_activation": ("gelu_pytorch_tanh",), "embedding_scale": (0,)},
)
_MODEL_KEYS = Keys("final_logit_softcapping attention.shared_kv_layers embedding_length_per_layer_input")
_UNSUPPORTED = {
    "embedding_length_per_layer_input": "per-layer embeddings",
    "attention.shared_kv_layers": "shared KV layers",
}


def gemma4(header: Header) -> Architecture:
    if found := [feature for key, feature in _UNSUPPORTED.items() if header.setting(key, 0)]:
        header.refuse(f"gemma4 models with {' and '.join(found)} (E2B and E4B) are not supported")
    windows = read_windows(header)
    ropes = {sliding: read_rope(header, False, sliding) for sliding in (False, True)}

    def read_layer(i: int) -> Layer:
        value_mode: ValueMode = "normed" if header.has(f"blk.{i}.attn_v.weight") else "normed keys"
        attention = Attention.read(header, i, ropes[windows[i] > 0], qk_norm=True, value_mode=value_mode)
        return gemma_layer(header, i, replace(attention, mask=AttentionMask(windows[i]), scale=1.0))

    architecture = decoder(header, read_layer)
    return replace(architecture, embedding_scale=header.hidden_size**0.5, logit_cap=read_logit_cap(header))


def read_windows(header: Header) -> list[int]:
    """Return each layer's sliding window, or 0 for a global layer."""
    num_layers, pattern = header.count("block_count"), header.setting("attention.sliding_window_pattern")
    if not isinstance(pattern, list) or len(pattern) != num_layers:
        header.refuse(f"attention.sliding_window_pattern must list all {num_layers} layers, not {pattern!r:.40}")
    return [header.count("attention.sliding_window") if sliding else 0 for sliding in pattern]


def gemma_layer(header: Header, layer: int, attention: Sublayer) -> Layer:
    """Return a layer made of the given attention, the file's MLP and MoE, and their post-norms."""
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
    return (
        PostNorm(attention, norm("post_attention_norm")),
        PostNorm(mlp, norm("post_ffw_norm"), header.optional(f"{at}layer_output_scale.weight", 1), parallel),
    )


GEMMA4 = Family("gemma4", gemma4, GEMMA4_LAYER_KEYS + MOE_KEYS + _MODEL_KEYS)
