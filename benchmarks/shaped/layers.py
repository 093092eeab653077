"""The sizes and the tensor groups that the model descriptions share."""

from collections.abc import Iterator
from dataclasses import dataclass

from shaped.tensors import Quant, Tensor, embedding_table, matrix, norms

_LINEAR_HEAD, _CONV_KERNEL = 128, 4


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
    intermediate: int
    heads: int
    kv_heads: int = 8
    head_dim: int = 128
    vocabulary: int = 151936
    context: int = 40960
    theta: float = 1e6
    linear_heads: tuple[int, int] = (16, 48)  # Gated DeltaNet has this many key heads and value heads.

    def keys(self, blocks: int) -> dict[str, object]:
        return {
            "block_count": blocks,
            "context_length": self.context,
            "embedding_length": self.hidden,
            "feed_forward_length": self.intermediate,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": self.theta,
        }


def blocks(count: int, quant: Quant) -> Iterator[tuple[str, Quant]]:
    """Yield each block's prefix and types. llama.cpp favours the first and last eighths, and every third block."""
    for block in range(count):
        favoured = block < count // 8 or block >= 7 * count // 8 or (block - count // 8) % 3 == 2
        yield f"blk.{block}.", quant if favoured else Quant(quant.default, quant.default)


def embedding_and_head(sizes: Sizes, quant: Quant, *, tied: bool) -> list[Tensor]:
    return [
        *embedding_table("token_embd", sizes.vocabulary, sizes.hidden, quant.high_precision if tied else quant.default),
        *([] if tied else matrix("output", sizes.vocabulary, sizes.hidden, quant.high_precision)),
        *norms("", sizes.hidden, "output_norm"),
    ]


def attention(prefix: str, sizes: Sizes, quant: Quant, *, gated: bool = False) -> list[Tensor]:
    queries, keys = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
    return [
        *norms(prefix, sizes.hidden, "attn_norm"),
        *norms(prefix, sizes.head_dim, "attn_q_norm", "attn_k_norm"),
        *matrix(f"{prefix}attn_q", queries * (2 if gated else 1), sizes.hidden, quant.default),
        *matrix(f"{prefix}attn_k", keys, sizes.hidden, quant.default),
        *matrix(f"{prefix}attn_v", keys, sizes.hidden, quant.high_precision),
        *matrix(f"{prefix}attn_output", sizes.hidden, queries, quant.default),
    ]


def gated_delta_net_keys(sizes: Sizes) -> dict[str, object]:
    k_heads, v_heads = sizes.linear_heads
    return {
        "full_attention_interval": 4,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": _CONV_KERNEL,
        "ssm.inner_size": v_heads * _LINEAR_HEAD,
        "ssm.state_size": _LINEAR_HEAD,
        "ssm.time_step_rank": v_heads,
        "ssm.group_count": k_heads,
    }


def gated_delta_net(prefix: str, sizes: Sizes, quant: Quant) -> list[Tensor]:
    k_heads, v_heads = sizes.linear_heads
    hidden, values, convolved = sizes.hidden, v_heads * _LINEAR_HEAD, (2 * k_heads + v_heads) * _LINEAR_HEAD
    return [
        *norms(prefix, hidden, "attn_norm"),
        *matrix(f"{prefix}attn_qkv", convolved, hidden, quant.high_precision),
        *matrix(f"{prefix}attn_gate", values, hidden, quant.default),
        *matrix(f"{prefix}ssm_alpha", v_heads, hidden, quant.default),
        *matrix(f"{prefix}ssm_beta", v_heads, hidden, quant.default),
        *matrix(f"{prefix}ssm_out", hidden, values, quant.default),
        *norms(prefix, _LINEAR_HEAD, "ssm_norm"),
        Tensor(f"{prefix}ssm_conv1d.weight", (convolved, _CONV_KERNEL), value=0.5),
        Tensor(f"{prefix}ssm_dt.bias", (v_heads,), value=-2.0),
        Tensor(f"{prefix}ssm_a", (v_heads,), value=-0.5),
    ]


def mlp(prefix: str, sizes: Sizes, quant: Quant, norm: str = "ffn_norm") -> list[Tensor]:
    return [
        *norms(prefix, sizes.hidden, norm),
        *matrix(f"{prefix}ffn_gate", sizes.intermediate, sizes.hidden, quant.default),
        *matrix(f"{prefix}ffn_up", sizes.intermediate, sizes.hidden, quant.default),
        *matrix(f"{prefix}ffn_down", sizes.hidden, sizes.intermediate, quant.high_precision),
    ]
