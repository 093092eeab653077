"""The keys and tensors of Qwen3-Next-80B-A3B, with or without its MTP block."""

from shaped.layers import Model, Sizes, attention, blocks, embedding_and_head
from shaped.tensors import QUANTS, Quant, Tensor, Type, matrix, norms

_SIZES = Sizes(48, 2048, 5120, heads=16, kv_heads=2, head_dim=256, context=262144, theta=1e7)
_K_HEADS, _V_HEADS, _HEAD_DIM, _CONV_KERNEL = 16, 32, 128, 4
_EXPERTS, _INTERMEDIATE = 512, 512


def qwen3_next(quant: Quant, layers: int | None, mtp_blocks: int = 1) -> Model:
    sizes, hidden, layers = _SIZES, _SIZES.hidden, layers or _SIZES.layers
    tensors = embedding_and_head(sizes, quant, tied=False)
    for layer, (prefix, types) in enumerate(blocks(layers + mtp_blocks, quant)):
        if layer == layers:  # This is the MTP block. llama.cpp refuses scale tensors in a block that it does not use.
            types = QUANTS["q8_0"] if types.default == Type.NVFP4 else types
            tensors += matrix(f"{prefix}nextn.eh_proj", hidden, 2 * hidden, types.default)
            tensors += norms(f"{prefix}nextn.", hidden, "enorm", "hnorm", "shared_head_norm")
        attends = layer % 4 == 3 or layer == layers
        tensors += attention(prefix, sizes, types, gated=True) if attends else _gated_delta_net(prefix, types)
        tensors += _moe(prefix, types)
    family_keys = {
        "nextn_predict_layers": mtp_blocks,
        "full_attention_interval": 4,
        "rope.dimension_count": 64,
        "expert_count": _EXPERTS,
        "expert_used_count": 10,
        "expert_feed_forward_length": _INTERMEDIATE,
        "expert_shared_feed_forward_length": _INTERMEDIATE,
        "ssm.conv_kernel": _CONV_KERNEL,
        "ssm.inner_size": _V_HEADS * _HEAD_DIM,
        "ssm.state_size": _HEAD_DIM,
        "ssm.time_step_rank": _V_HEADS,
        "ssm.group_count": _K_HEADS,
    }
    return Model("qwen3next", sizes.vocabulary, sizes.keys(layers + mtp_blocks) | family_keys, tensors)


def _gated_delta_net(prefix: str, quant: Quant) -> list[Tensor]:
    hidden, values, convolved = _SIZES.hidden, _V_HEADS * _HEAD_DIM, (2 * _K_HEADS + _V_HEADS) * _HEAD_DIM
    return [
        *norms(prefix, hidden, "attn_norm"),
        *matrix(f"{prefix}attn_qkv", convolved, hidden, quant.high_precision),
        *matrix(f"{prefix}attn_gate", values, hidden, quant.default),
        *matrix(f"{prefix}ssm_ba", 2 * _V_HEADS, hidden, quant.default),
        *matrix(f"{prefix}ssm_out", hidden, values, quant.default),
        *norms(prefix, _HEAD_DIM, "ssm_norm"),
        Tensor(f"{prefix}ssm_conv1d.weight", (convolved, _CONV_KERNEL), value=0.5),
        Tensor(f"{prefix}ssm_dt.bias", (_V_HEADS,), value=-2.0),
        Tensor(f"{prefix}ssm_a", (_V_HEADS,), value=-0.5),
    ]


def _moe(prefix: str, quant: Quant) -> list[Tensor]:
    hidden, tensors = _SIZES.hidden, norms(prefix, _SIZES.hidden, "post_attention_norm")
    tensors.append(Tensor(f"{prefix}ffn_gate_inp.weight", (_EXPERTS, hidden), value=None))
    tensors.append(Tensor(f"{prefix}ffn_gate_inp_shexp.weight", (hidden,), value=None))
    for suffix, stack in (("exps", (_EXPERTS,)), ("shexp", ())):
        tensors += matrix(f"{prefix}ffn_gate_{suffix}", _INTERMEDIATE, hidden, quant.default, stack)
        tensors += matrix(f"{prefix}ffn_up_{suffix}", _INTERMEDIATE, hidden, quant.default, stack)
        tensors += matrix(f"{prefix}ffn_down_{suffix}", hidden, _INTERMEDIATE, quant.high_precision, stack)
    return tensors
