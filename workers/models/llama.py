"""Llama 2 and 3, Mistral and SmolLM2."""

from tandem.workers.models.architecture import Architecture, decoder
from tandem.workers.models.attention import Attention
from tandem.workers.models.feed_forward import FeedForward
from tandem.workers.models.header import Header
from tandem.workers.models.rotary import read_rotary


def llama(header: Header) -> Architecture:
    if header.setting("expert_count", 0):
        header.refuse("llama models with experts (Mixtral) are not supported")
    # llama.cpp's converter reorders each head's query and key rows so that the pairs which turn together are adjacent.
    rotary = read_rotary(header, adjacent_pairs=header.checkpoint.container == "gguf")
    return decoder(header, lambda i: (Attention.read(header, i, rotary), FeedForward.read(header, i)))
