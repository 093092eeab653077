"""The keys and tensors of real models."""

from collections.abc import Callable
from functools import partial

from shaped.deepseek import deepseek_v4_flash
from shaped.gemma import gemma4, gemma4_assistant, gemma4_eagle3
from shaped.layers import Model, Sizes, attention, blocks, ends, feed_forward
from shaped.tensors import QUANTS, Quant, Tensor, Type, matrix, norms, table

_QWEN38 = Sizes(64, 5120, 17408, heads=24, kv_heads=4, head=256, vocabulary=248320, context=262144, theta=1e7)
_DFLASH2 = Sizes(5, 5120, 17408, heads=32, vocabulary=248320, context=262144, theta=1e7)


def _qwen3(sizes: Sizes, quant: Quant, layers: int | None, *, tied: bool) -> Model:
    layers, tensors = layers or sizes.layers, ends(sizes, quant, tied=tied)
    for at, types in blocks(layers, quant):
        tensors += attention(at, sizes, types) + feed_forward(at, sizes, types)
    return Model("qwen3", sizes.vocabulary, sizes.keys(layers), tensors)


def _qwen38(quant: Quant, layers: int | None) -> Model:
    sizes, layers, (keys, values, size, taps) = _QWEN38, layers or _QWEN38.layers, (16, 48, 128, 4)
    tensors, hidden, convolved = ends(sizes, quant, tied=False), sizes.hidden, (2 * keys + values) * size
    for layer, (at, types) in enumerate(blocks(layers + 1, quant)):
        if layer == layers:  # MTP. llama.cpp refuses side tensors in a block that it does not use.
            types = QUANTS["q8_0"] if types.usual == Type.NVFP4 else types
            tensors += matrix(f"{at}nextn.eh_proj", hidden, 2 * hidden, types.usual)
            tensors += norms(f"{at}nextn.", hidden, "enorm", "hnorm", "shared_head_norm")
        if layer % 4 == 3 or layer == layers:
            tensors += attention(at, sizes, types, gated=True)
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
        tensors += feed_forward(at, sizes, types, norm="post_attention_norm")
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
    for at, types in blocks(sizes.layers, quant):
        tensors += attention(at, sizes, types) + feed_forward(at, sizes, types)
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


MODELS: dict[str, Callable[[Quant, int | None], Model]] = {
    "qwen3-8b": partial(_qwen3, Sizes(36, 4096, 12288, heads=32), tied=False),
    "qwen3-0.6b": partial(_qwen3, Sizes(28, 1024, 3072, heads=16), tied=True),
    "qwen3.8-27b": _qwen38,
    "qwen3.8-27b-dflash2": _qwen38_dflash2,
    "gemma4-26b-a4b": gemma4,
    "gemma4-26b-a4b-eagle3": gemma4_eagle3,
    "gemma4-26b-a4b-assistant": gemma4_assistant,
    "deepseek-v4-flash": deepseek_v4_flash,
}
