"""Qwen2 and 2.5, and Qwen3, dense or with experts."""

from tandem.workers.layers.attention import Attention
from tandem.workers.layers.mlp import MLP
from tandem.workers.layers.moe import MoE
from tandem.workers.layers.rope import read_rope
from tandem.workers.models.architecture import Architecture, decoder
from tandem.workers.weights.header import Header


def qwen2(header: Header) -> Architecture:
    rotary = read_rope(header, adjacent_pairs=False)
    return decoder(header, lambda i: (Attention.read(header, i, rotary, biased=True), MLP.read(header, i)))


def qwen3(header: Header) -> Architecture:
    rotary = read_rope(header, adjacent_pairs=False)
    return decoder(header, lambda i: (Attention.read(header, i, rotary, head_norms=True), MLP.read(header, i)))


def qwen3moe(header: Header) -> Architecture:
    rotary = read_rope(header, adjacent_pairs=False)
    return decoder(header, lambda i: (Attention.read(header, i, rotary, head_norms=True), MoE.read(header, i)))
