"""What the models are made of."""

from collections.abc import Iterator
from dataclasses import dataclass

from shaped.tensors import Quant, Tensor, matrix, norms, table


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


def blocks(count: int, quant: Quant) -> Iterator[tuple[str, Quant]]:
    """The quantiser spends its extra bits on the first and last eighths, and on every third block between."""
    for block in range(count):
        favoured = block < count // 8 or block >= 7 * count // 8 or (block - count // 8) % 3 == 2
        yield f"blk.{block}.", quant if favoured else Quant(quant.usual, quant.usual)


def ends(sizes: Sizes, quant: Quant, *, tied: bool) -> list[Tensor]:
    return [
        *table("token_embd", sizes.vocabulary, sizes.hidden, quant.wide if tied else quant.usual),
        *([] if tied else matrix("output", sizes.vocabulary, sizes.hidden, quant.wide)),
        *norms("", sizes.hidden, "output_norm"),
    ]


def attention(at: str, sizes: Sizes, quant: Quant, *, gated: bool = False) -> list[Tensor]:
    queries, keys = sizes.heads * sizes.head, sizes.kv_heads * sizes.head
    return [
        *norms(at, sizes.hidden, "attn_norm"),
        *norms(at, sizes.head, "attn_q_norm", "attn_k_norm"),
        *matrix(f"{at}attn_q", queries * (2 if gated else 1), sizes.hidden, quant.usual),
        *matrix(f"{at}attn_k", keys, sizes.hidden, quant.usual),
        *matrix(f"{at}attn_v", keys, sizes.hidden, quant.wide),
        *matrix(f"{at}attn_output", sizes.hidden, queries, quant.usual),
    ]


def feed_forward(at: str, sizes: Sizes, quant: Quant, norm: str = "ffn_norm") -> list[Tensor]:
    return [
        *norms(at, sizes.hidden, norm),
        *matrix(f"{at}ffn_gate", sizes.inner, sizes.hidden, quant.usual),
        *matrix(f"{at}ffn_up", sizes.inner, sizes.hidden, quant.usual),
        *matrix(f"{at}ffn_down", sizes.hidden, sizes.inner, quant.wide),
    ]
