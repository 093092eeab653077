"""The keys and tensors of gpt-oss, whose experts are always MXFP4."""

from shaped.layers import Model, Sizes, attention, blocks, embedding_and_head
from shaped.tensors import Quant, Tensor, Type, norms

_SIZES = Sizes(36, 2880, 2880, heads=64, head_dim=64, vocabulary=201088, context=131072, theta=150000.0)


def gpt_oss(full_layers: int, experts: int, quant: Quant, layers: int | None) -> Model:
    sizes, hidden, layers = _SIZES, _SIZES.hidden, layers or full_layers
    tensors = embedding_and_head(sizes, quant, tied=False)
    for prefix, types in blocks(layers, quant):
        dense = [each for each in attention(prefix, sizes, types) if each.shape != (sizes.head_dim,)]  # No QK norms.
        weighted = [
            *(each for each in dense if len(each.shape) == 2),
            Tensor(f"{prefix}ffn_gate_inp.weight", (experts, hidden), value=None),
            *(
                Tensor(f"{prefix}ffn_{n}_exps.weight", (experts, hidden, hidden), Type.MXFP4)
                for n in ("gate", "up", "down")
            ),
        ]
        tensors += [
            *(each for each in dense if len(each.shape) == 1),
            *weighted,
            *(Tensor(each.name.replace(".weight", ".bias"), each.shape[:-1], value=0.0) for each in weighted),
            *norms(prefix, sizes.heads, "attn_sinks"),
            *norms(prefix, hidden, "post_attention_norm"),
        ]
    family_keys = {
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "expert_count": experts,
        "expert_used_count": 4,
        "expert_feed_forward_length": sizes.intermediate,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    return Model("gpt-oss", sizes.vocabulary, sizes.keys(layers) | family_keys, tensors)
