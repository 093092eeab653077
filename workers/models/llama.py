"""Llama 2 and 3, Mistral and SmolLM2."""

from tandem.workers.layers.attention import Attention
from tandem.workers.layers.mlp import MLP
from tandem.workers.layers.rope import read_rope
from tandem.workers.models.architecture import Architecture, decoder
from tandem.workers.weights.header import Header


def llama(header: Header) -> Architecture:
    if header.setting("expert_count", 0):
        header.refuse("llama models with experts (Mixtral) are not supported")
    # llama.cpp's converter reorders each head's query and key rows so that the pairs which turn together are adjacent.
    rotary = read_rope(header, adjacent_pairs=header.checkpoint.container == "gguf")
    return decoder(header, lambda i: (Attention.read(header, i, rotary), MLP.read(header, i)))
