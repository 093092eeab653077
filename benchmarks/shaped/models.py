"""The keys and tensors of real models."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from shaped.tensors import QUANTS, Quant, Tensor, Type, matrix, norms, table


@dataclass(frozen=True)
class Model:
    architecture: str
    vocabulary: int
    keys: dict[str, object]
    tensors: list[Tensor]


@dataclass(frozen=True)
class Sizes:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int = 8
    head: int = 128
    vocabulary: int = 151936
    context: int = 40960
    theta: float = 1e6

    def keys(self, blocks: int) -> dict[str, object]:
        return {
            "block_count": blocks,
            "context_length": self.context,
            "embedding_length": self.hidden,
            "feed_forward_length": self.inner,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head,
            "attention.value_length": self.head,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": self.theta,
        }


_QWEN38 = Sizes(64, 5120, 17408, heads=24, kv_heads=4, head=256, vocabulary=248320, context=262144, theta=1e7)
_DFLASH2 = Sizes(5, 5120, 17408, heads=32, vocabulary=248320, context=262144, theta=1e7)
_GEMMA4 = Sizes(30, 2816, 2112, heads=16, head=256, vocabulary=262144, context=262144, theta=1e4)  # a sliding layer's


def _qwen3(sizes: Sizes, quant: Quant, layers: int | None, *, tied: bool) -> Model:
    layers, tensors = layers or sizes.layers, _ends(sizes, quant, tied=tied)
    for at, types in _blocks(layers, quant):
        tensors += _attention(at, sizes, types) + _feed_forward(at, sizes, types)
    return Model("qwen3", sizes.vocabulary, sizes.keys(layers), tensors)


def _qwen38(quant: Quant, layers: int | None) -> Model:
    sizes, layers, (keys, values, size, taps) = _QWEN38, layers or _QWEN38.layers, (16, 48, 128, 4)
    tensors, hidden, convolved = _ends(sizes, quant, tied=False), sizes.hidden, (2 * keys + values) * size
    for layer, (at, types) in enumerate(_blocks(layers + 1, quant)):
        if layer == layers:  # MTP. llama.cpp refuses side tensors in a block that it does not use.
            types = QUANTS["q8_0"] if types.usual == Type.NVFP4 else types
            tensors += matrix(f"{at}nextn.eh_proj", hidden, 2 * hidden, types.usual)
            tensors += norms(f"{at}nextn.", hidden, "enorm", "hnorm", "shared_head_norm")
        if layer % 4 == 3 or layer == layers:
            tensors += _attention(at, sizes, types, gated=True)
        else:
            tensors += [
                *norms(at, hidden, "attn_norm"),
                *matrix(f"{at}attn_qkv", convolved, hidden, types.wide),
                *matrix(f"{at}attn_gate", values * size, hidden, types.usual),
                *matrix(f"{at}ssm_alpha", values, hidden, types.usual),
                *matrix(f"{at}ssm_beta", values, hidden, types.usual),
                *matrix(f"{at}ssm_out", hidden, values * size, types.usual),
                *norms(at, size, "ssm_norm"),
                Tensor(f"{at}ssm_conv1d.weight", (convolved, taps), value=0.5),
                Tensor(f"{at}ssm_dt.bias", (values,), value=-2.0),
                Tensor(f"{at}ssm_a", (values,), value=-0.5),
            ]
        tensors += _feed_forward(at, sizes, types, norm="post_attention_norm")
    own = {
        "nextn_predict_layers": 1,
        "full_attention_interval": 4,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": taps,
        "ssm.inner_size": values * size,
        "ssm.state_size": size,
        "ssm.time_step_rank": values,
        "ssm.group_count": keys,
    }
    return Model("qwen35", sizes.vocabulary, sizes.keys(layers + 1) | own, tensors)


def _qwen38_dflash2(quant: Quant, target_layers: int | None) -> Model:
    """It keeps all its layers. Its taps move to fit a target that was cut short."""
    sizes, hidden, (kernel, group, rank) = _DFLASH2, _DFLASH2.hidden, (2, 16, 256)
    taps = [tap * (target_layers or _QWEN38.layers) // _QWEN38.layers for tap in (6, 20, 34, 48, 62)]
    tensors = [
        *matrix("fc", hidden, len(taps) * hidden, quant.usual),
        *norms("", hidden, "enc.output_norm", "output_norm"),
        *table("selector_predecessor", sizes.vocabulary, rank, quant.usual),
        *table("selector_successor", sizes.vocabulary, rank, quant.usual),
        *matrix("selector_hidden", rank, hidden, quant.usual),
    ]
    for at, types in _blocks(sizes.layers, quant):
        tensors += _attention(at, sizes, types) + _feed_forward(at, sizes, types)
        for part in ("attn", "ffn"):
            tensors.append(Tensor(f"{at}{part}_conv_base", (2, kernel, hidden), value=0.5))
            tensors += matrix(f"{at}{part}_conv_proj", 2 * kernel * hidden // group, hidden, types.usual)
    own = {
        "target_layers": taps,
        "block_size": 8,
        "conv_kernel_size": kernel,
        "conv_group_size": group,
        "selector_rank": rank,
        "selector_top_k": 16,
        "attention.causal": False,
        "attention.sliding_window": 2048,
        "attention.sliding_window_pattern": [True] * sizes.layers,
        "rope.dimension_sections": [sizes.head // 2, 0, 0, 0],
    }
    return Model("dflash", sizes.vocabulary, sizes.keys(sizes.layers) | own, tensors)


def _gemma4(quant: Quant, layers: int | None) -> Model:
    sliding, full = _GEMMA4, replace(_GEMMA4, kv_heads=2, head=512, theta=1e6)
    layers, hidden, (experts, inner) = layers or sliding.layers, sliding.hidden, (128, 704)
    each_layer = [full if layer % 6 == 5 else sliding for layer in range(layers)]
    tensors = _ends(sliding, quant, tied=True)
    if full in each_layer:
        tensors.append(Tensor("rope_freqs.weight", (256,), value=[1.0] * 64 + [1e30] * 192))
    for sizes, (at, types) in zip(each_layer, _blocks(layers, quant), strict=True):
        # Attention does not scale its scores, so the heads' norms must.
        attention = [each for each in _attention(at, sizes, types) if sizes is sliding or "attn_v" not in each.name]
        down = matrix(f"{at}ffn_down_exps", hidden, inner, types.wide, (experts,))
        tensors += [
            *(each._replace(value=sizes.head**-0.25) if each.shape == (sizes.head,) else each for each in attention),
            *_feed_forward(at, sizes, types),
            *norms(at, hidden, "post_attention_norm", "pre_ffw_norm_2"),
            *norms(at, hidden, "post_ffw_norm", "post_ffw_norm_1", "post_ffw_norm_2"),
            *norms(at, 1, "layer_output_scale"),
            Tensor(f"{at}ffn_gate_inp.weight", (experts, hidden), value=None),
            Tensor(f"{at}ffn_gate_inp.scale", (hidden,), value=hidden**0.5),
            *matrix(f"{at}ffn_gate_up_exps", 2 * inner, hidden, types.usual, (experts,)),
            *down,
            *([] if down[1:] else [Tensor(f"{at}ffn_down_exps.scale", (experts,))]),
        ]
    own = {
        "attention.head_count_kv": [sizes.kv_heads for sizes in each_layer],
        "attention.key_length_swa": sliding.head,
        "attention.value_length_swa": sliding.head,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": [sizes is sliding for sizes in each_layer],
        "attention.shared_kv_layers": 0,
        "rope.freq_base_swa": sliding.theta,
        "rope.dimension_count": full.head,
        "rope.dimension_count_swa": sliding.head,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": inner,
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    }
    return Model("gemma4", sliding.vocabulary, full.keys(layers) | own, tensors)


def _gemma4_eagle3(quant: Quant, target_layers: int | None) -> Model:
    """Its taps move to fit a target that was cut short."""
    sizes, hidden, drafted = _GEMMA4, _GEMMA4.hidden, 32000
    taps = [tap * (target_layers or sizes.layers) // sizes.layers for tap in (2, 15, 27)]
    tensors = [
        Tensor("d2t", (drafted,), Type.I64, range(0, 8 * drafted, 8)),
        *table("token_embd", sizes.vocabulary, hidden, quant.usual),
        *matrix("output", drafted, hidden, quant.wide),
        *matrix("fc", hidden, len(taps) * hidden, quant.usual),
        *norms("", hidden, "output_norm", "blk.0.attn_norm", "blk.0.attn_norm_2"),
        *matrix("blk.0.attn_output", hidden, sizes.heads * sizes.head, quant.usual),
        *_feed_forward("blk.0.", sizes, quant),
    ]
    for name, heads in (("q", sizes.heads), ("k", sizes.kv_heads), ("v", sizes.kv_heads)):
        tensors += matrix(f"blk.0.attn_{name}", heads * sizes.head, 2 * hidden, quant.usual)
    own = {"target_layers": taps, "target_hidden_size": hidden, "norm_before_residual": True}
    return Model("eagle3", sizes.vocabulary, sizes.keys(1) | own, tensors)


def _blocks(count: int, quant: Quant) -> Iterator[tuple[str, Quant]]:
    """The quantiser spends its extra bits on the first and last eighths, and on every third block between."""
    for block in range(count):
        favoured = block < count // 8 or block >= 7 * count // 8 or (block - count // 8) % 3 == 2
        yield f"blk.{block}.", quant if favoured else Quant(quant.usual, quant.usual)


def _ends(sizes: Sizes, quant: Quant, *, tied: bool) -> list[Tensor]:
    return [
        *table("token_embd", sizes.vocabulary, sizes.hidden, quant.wide if tied else quant.usual),
        *([] if tied else matrix("output", sizes.vocabulary, sizes.hidden, quant.wide)),
        *norms("", sizes.hidden, "output_norm"),
    ]


def _attention(at: str, sizes: Sizes, quant: Quant, *, gated: bool = False) -> list[Tensor]:
    queries, keys = sizes.heads * sizes.head, sizes.kv_heads * sizes.head
    return [
        *norms(at, sizes.hidden, "attn_norm"),
        *norms(at, sizes.head, "attn_q_norm", "attn_k_norm"),
        *matrix(f"{at}attn_q", queries * (2 if gated else 1), sizes.hidden, quant.usual),
        *matrix(f"{at}attn_k", keys, sizes.hidden, quant.usual),
        *matrix(f"{at}attn_v", keys, sizes.hidden, quant.wide),
        *matrix(f"{at}attn_output", sizes.hidden, queries, quant.usual),
    ]


def _feed_forward(at: str, sizes: Sizes, quant: Quant, norm: str = "ffn_norm") -> list[Tensor]:
    return [
        *norms(at, sizes.hidden, norm),
        *matrix(f"{at}ffn_gate", sizes.inner, sizes.hidden, quant.usual),
        *matrix(f"{at}ffn_up", sizes.inner, sizes.hidden, quant.usual),
        *matrix(f"{at}ffn_down", sizes.hidden, sizes.inner, quant.wide),
    ]


MODELS: dict[str, Callable[[Quant, int | None], Model]] = {
    "qwen3-8b": partial(_qwen3, Sizes(36, 4096, 12288, heads=32), tied=False),
    "qwen3-0.6b": partial(_qwen3, Sizes(28, 1024, 3072, heads=16), tied=True),
    "qwen3.8-27b": _qwen38,
    "qwen3.8-27b-dflash2": _qwen38_dflash2,
    "gemma4-26b-a4b": _gemma4,
    "gemma4-26b-a4b-eagle3": _gemma4_eagle3,
}
