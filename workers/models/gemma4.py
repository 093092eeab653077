"""Gemma 4, dense or with experts: sliding and global attention, and a norm on each side of every branch."""

from dataclasses import replace

from tandem.kernels.ops.activation.interface import TANH_GELU
from tandem.kernels.ops.attention.interface import AttentionMask, ValueMode
from tandem.workers.layers.attention import Attention
from tandem.workers.layers.mlp import MLP
from tandem.workers.layers.moe import MoE
from tandem.workers.layers.post_norm import ParallelMoE, PostNorm
from tandem.workers.layers.rope import read_rope
from tandem.workers.models.architecture import Architecture, Sublayer, decoder, read_logit_cap
from tandem.workers.weights.header import Header, WeightSpec

_SMALL_MODELS = {
    "embedding_length_per_layer_input": "per-layer embeddings",
    "attention.shared_kv_layers": "shared KV layers",
}


def gemma4(header: Header) -> Architecture:
    if found := [feature for key, feature in _SMALL_MODELS.items() if header.setting(key, 0)]:
        header.refuse(f"gemma4 models with {' and '.join(found)} (E2B and E4B) are not supported")
    windows = read_windows(header)
    rotaries = {sliding: read_rope(header, False, sliding) for sliding in (False, True)}

    def layer(i: int) -> tuple[Sublayer, ...]:
        values: ValueMode = "normed" if header.has(f"blk.{i}.attn_v.weight") else "normed keys"
        attention = Attention.read(header, i, rotaries[windows[i] > 0], head_norms=True, values=values)
        return layer_around(header, i, replace(attention, mask=AttentionMask(windows[i]), scale=1.0))

    return replace(
        decoder(header, layer),
        embedding_scale=header.count("embedding_length") ** 0.5,
        logit_cap=read_logit_cap(header),
    )


def read_windows(header: Header) -> list[int]:
    """Of each layer; 0 for a global one."""
    layers, pattern = header.count("block_count"), header.setting("attention.sliding_window_pattern")
    if not isinstance(pattern, list) or len(pattern) != layers:
        header.refuse(f"attention.sliding_window_pattern must list all {layers} layers, not {pattern!r:.40}")
    return [header.count("attention.sliding_window") if sliding else 0 for sliding in pattern]


def layer_around(header: Header, layer: int, attention: Sublayer) -> tuple[Sublayer, ...]:
    at, width, beside = f"blk.{layer}.", header.count("embedding_length"), None

    def norm(name: str) -> WeightSpec:
        return header.parameter(f"{at}{name}.weight", width)

    if header.has(f"{at}ffn_gate_inp.weight"):
        beside = ParallelMoE(
            mixture=MoE.read(header, layer, "pre_ffw_norm_2", activation=TANH_GELU),
            router_norm=header.unscaled(f"{at}ffn_gate_inp.scale", width),
            term_norms=(norm("post_ffw_norm_1"), norm("post_ffw_norm_2")),
        )
    dense = replace(MLP.read(header, layer), activation=TANH_GELU)
    return (
        PostNorm(attention, norm("post_attention_norm")),
        PostNorm(dense, norm("post_ffw_norm"), header.optional(f"{at}layer_output_scale.weight", 1), beside),
    )
