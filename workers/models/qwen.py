"""Qwen2 and 2.5, and Qwen3, dense or MoE."""

from tandem.workers.layers.attention import Attention
from tandem.workers.layers.mlp import MLP
from tandem.workers.layers.moe import MoE
from tandem.workers.layers.rope import read_rope
from tandem.workers.models.architecture import Architecture, Family, decoder
from tandem.workers.models.known_keys import GQA_KEYS, MLP_KEYS, MOE_KEYS, Keys
from tandem.workers.weights.header import Header


def qwen2(header: Header) -> Architecture:
    rope = read_rope(header, interleaved=False)
    return decoder(header, lambda i: (Attention.read(header, i, rope, bias=True), MLP.read(header, i)))


def qwen3(header: Header) -> Architecture:
    rope = read_rope(header, interleaved=False)
    return decoder(header, lambda i: (Attention.read(header, i, rope, qk_norm=True), MLP.read(header, i)))


def qwen3moe(header: Header) -> Architecture:
    rope = read_rope(header, interleaved=False)
    return decoder(header, lambda i: (Attention.read(header, i, rope, qk_norm=True), MoE.read(header, i)))


_QWEN2_KEYS = GQA_KEYS + MLP_KEYS + Keys(harmless="use_parallel_residual")  # Qwen1.5's files set it, to no effect.
QWEN2 = Family("qwen2", qwen2, _QWEN2_KEYS)
QWEN3 = Family("qwen3", qwen3, GQA_KEYS + MLP_KEYS)
QWEN3_MOE = Family("qwen3moe", qwen3moe, GQA_KEYS + MOE_KEYS)
