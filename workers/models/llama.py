"""Llama 2 and 3, Mistral and SmolLM2."""

from tandem.workers.layers.attention import Attention
from tandem.workers.layers.mlp import MLP
from tandem.workers.layers.rope import read_rope
from tandem.workers.models.architecture import Architecture, Family, decoder
from tandem.workers.models.known_keys import GQA_KEYS, MLP_KEYS
from tandem.workers.weights.header import Header


def llama(header: Header) -> Architecture:
    if header.setting("expert_count", 0):
        header.refuse("llama models with experts (Mixtral) are not supported")
    # llama.cpp's converter permutes the rows of Q and K, so RoPE is interleaved in a GGUF but not in a folder.
    rope = read_rope(header, interleaved=header.checkpoint.container == "gguf")
    return decoder(header, lambda i: (Attention.read(header, i, rope), MLP.read(header, i)))


LLAMA = Family("llama", llama, GQA_KEYS + MLP_KEYS)
