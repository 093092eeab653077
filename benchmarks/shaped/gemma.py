"""The keys and tensors of Gemma 4 26B-A4B with its drafters, and of E2B and E4B."""

from dataclasses import replace
from functools import partial

from shaped.layers import Model, Sizes, attention, blocks, embedding_and_head, mlp
from shaped.tensors import Quant, Tensor, Type, embedding_table, matrix, norms

# These are the sizes of a sliding-window layer.
_GEMMA4 = Sizes(30, 2816, 2112, heads=16, head_dim=256, vocabulary=262144, context=262144, theta=1e4)
_GEMMA4_ROPE = Tensor("rope_freqs.weight", (256,), value=[1.0] * 64 + [1e30] * 192)
_E2B = Sizes(35, 1536, 6144, heads=8, kv_heads=1, head_dim=256, vocabulary=262144, context=131072, theta=1e4)
_E4B = replace(_E2B, layers=42, hidden=2560, intermediate=10240, kv_heads=2)
_PER_LAYER_INPUT = 256


def _gemma4_keys(sliding: Sizes, each_layer: list[Sizes]) -> dict[str, object]:
    full = _global_layer(sliding)
    return full.keys(len(each_layer)) | {
        "attention.head_count_kv": [sizes.kv_heads for sizes in each_layer],
        "attention.key_length_swa": sliding.head_dim,
        "attention.value_length_swa": sliding.head_dim,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": [sizes.head_dim == sliding.head_dim for sizes in each_layer],
        "attention.shared_kv_layers": 0,
        "rope.freq_base_swa": sliding.theta,
        "rope.dimension_count": full.head_dim,
        "rope.dimension_count_swa": sliding.head_dim,
        "embedding_length_per_layer_input": 0,
    }


def _global_layer(sliding: Sizes) -> Sizes:
    return replace(sliding, kv_heads=min(sliding.kv_heads, 2), head_dim=512, theta=1e6)


def _gemma4_layer(prefix: str, sizes: Sizes, quant: Quant, *omitted: str) -> list[Tensor]:
    """Return a layer's tensors. Gemma does not scale attention scores, so the QK norms' weights must."""
    kept = [each for each in attention(prefix, sizes, quant) if not each.name.removeprefix(prefix).startswith(omitted)]
    return [
        *(each._replace(value=sizes.head_dim**-0.25) if each.shape == (sizes.head_dim,) else each for each in kept),
        *mlp(prefix, sizes, quant),
        *norms(prefix, sizes.hidden, "post_attention_norm", "post_ffw_norm"),
        *norms(prefix, 1, "layer_output_scale"),
    ]


def gemma4(quant: Quant, layers: int | None) -> Model:
    sliding, full, hidden, (experts, intermediate) = _GEMMA4, _global_layer(_GEMMA4), _GEMMA4.hidden, (128, 704)
    each_layer = [full if layer % 6 == 5 else sliding for layer in range(layers or sliding.layers)]
    tensors = embedding_and_head(sliding, quant, tied=True) + [_GEMMA4_ROPE] * (full in each_layer)
    for sizes, (prefix, types) in zip(each_layer, blocks(len(each_layer), quant), strict=True):
        down = matrix(f"{prefix}ffn_down_exps", hidden, intermediate, types.high_precision, (experts,))
        tensors += [
            *_gemma4_layer(prefix, sizes, types, *(["attn_v"] if sizes == full else [])),
            *norms(prefix, hidden, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"),
            Tensor(f"{prefix}ffn_gate_inp.weight", (experts, hidden), value=None),
            Tensor(f"{prefix}ffn_gate_inp.scale", (hidden,), value=hidden**0.5),
            *matrix(f"{prefix}ffn_gate_up_exps", 2 * intermediate, hidden, types.default, (experts,)),
            *down,
            *([] if down[1:] else [Tensor(f"{prefix}ffn_down_exps.scale", (experts,))]),
        ]
    family_keys = {
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": intermediate,
        "final_logit_softcapping": 30.0,
    }
    return Model("gemma4", sliding.vocabulary, _gemma4_keys(sliding, each_layer) | family_keys, tensors)


def _small(sliding: Sizes, period: int, shared: int, wider: int, quant: Quant, layers: int | None) -> Model:
    """Describe E2B or E4B. A truncated model loses the layers that share KV caches first."""
    count, hidden, size = layers or sliding.layers, sliding.hidden, _PER_LAYER_INPUT
    first_shared, full = min(sliding.layers - shared, count), _global_layer(sliding)
    each_layer = [full if layer % period == period - 1 else sliding for layer in range(count)]
    each_layer[first_shared:] = (replace(each, intermediate=wider) for each in each_layer[first_shared:])
    tensors = [
        *embedding_and_head(sliding, quant, tied=True),
        *[_GEMMA4_ROPE] * (full in each_layer),
        *embedding_table("per_layer_token_embd", sliding.vocabulary, count * size, quant.high_precision),
        *embedding_table("per_layer_model_proj", count * size, hidden, quant.default),
        *norms("", size, "per_layer_proj_norm"),
    ]
    for layer, (sizes, (prefix, types)) in enumerate(zip(each_layer, blocks(count, quant), strict=True)):
        tensors += [
            *_gemma4_layer(prefix, sizes, types, *["attn_k", "attn_v"] * (layer >= first_shared)),
            *embedding_table(f"{prefix}inp_gate", size, hidden, types.default),
            *embedding_table(f"{prefix}proj", hidden, size, types.default),
            *norms(prefix, hidden, "post_norm"),
        ]
    family_keys = {
        "feed_forward_length": [sizes.intermediate for sizes in each_layer],
        "attention.sliding_window": 512,
        "attention.shared_kv_layers": count - first_shared,
        "embedding_length_per_layer_input": size,
        "final_logit_softcapping": 30.0,
    }
    return Model("gemma4", sliding.vocabulary, _gemma4_keys(sliding, each_layer) | family_keys, tensors)


gemma4_e2b = partial(_small, _E2B, 5, 20, 2 * _E2B.intermediate)
gemma4_e4b = partial(_small, _E4B, 6, 18, _E4B.intermediate)


def gemma4_assistant(quant: Quant, target_layers: int | None) -> Model:
    sliding = replace(_GEMMA4, hidden=1024, intermediate=8192)
    each_layer = [sliding] * 3 + [_global_layer(sliding)]
    tensors = [
        *embedding_and_head(sliding, quant, tied=True),
        _GEMMA4_ROPE,
        *matrix("nextn.pre_projection", sliding.hidden, 2 * _GEMMA4.hidden, quant.default),
        *matrix("nextn.post_projection", _GEMMA4.hidden, sliding.hidden, quant.default),
    ]
    for sizes, (prefix, types) in zip(each_layer, blocks(4, quant), strict=True):
        tensors += _gemma4_layer(prefix, sizes, types, "attn_k", "attn_v")
    family_keys = {"embedding_length_out": _GEMMA4.hidden, "nextn_predict_layers": 4, "attention.shared_kv_layers": 4}
    return Model("gemma4-assistant", sliding.vocabulary, _gemma4_keys(sliding, each_layer) | family_keys, tensors)


def gemma4_eagle3(quant: Quant, target_layers: int | None) -> Model:
    """Describe the EAGLE-3 drafter. The target layers that it reads are moved to fit a truncated target."""
    sizes, hidden, drafted = _GEMMA4, _GEMMA4.hidden, 32000
    aux_layers = [layer * (target_layers or sizes.layers) // sizes.layers for layer in (2, 15, 27)]
    tensors = [
        Tensor("d2t", (drafted,), Type.I64, range(0, 8 * drafted, 8)),
        *embedding_table("token_embd", sizes.vocabulary, hidden, quant.default),
        *matrix("output", drafted, hidden, quant.high_precision),
        *matrix("fc", hidden, len(aux_layers) * hidden, quant.default),
        *norms("", hidden, "output_norm", "blk.0.attn_norm", "blk.0.attn_norm_2"),
        *matrix("blk.0.attn_output", hidden, sizes.heads * sizes.head_dim, quant.default),
        *mlp("blk.0.", sizes, quant),
    ]
    for name, heads in (("q", sizes.heads), ("k", sizes.kv_heads), ("v", sizes.kv_heads)):
        tensors += matrix(f"blk.0.attn_{name}", heads * sizes.head_dim, 2 * hidden, quant.default)
    family_keys = {"target_layers": aux_layers, "target_hidden_size": hidden, "norm_before_residual": True}
    return Model("eagle3", sizes.vocabulary, sizes.keys(1) | family_keys, tensors)
