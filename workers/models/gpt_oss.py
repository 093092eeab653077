"""OpenAI's gpt-oss. Its attention has sinks and alternates a short window with none, and every matrix has a bias."""

from dataclasses import replace

from tandem.kernels.ops.activation.interface import Activation
from tandem.kernels.ops.attention.interface import AttentionMask
from tandem.workers.layers.attention import Attention
from tandem.workers.layers.moe import MoE
from tandem.workers.layers.rope import read_rope
from tandem.workers.models.architecture import Architecture, Family, Layer, decoder, read_windows
from tandem.workers.models.known_keys import GQA_KEYS, MOE_KEYS, Keys
from tandem.workers.weights.header import Header

ACTIVATION = Activation(slope=1.702, cubic=0.0, limit=7.0)  # GGUF has no keys for these.
_KEYS = GQA_KEYS + MOE_KEYS + Keys("attention.sliding_window attention.sliding_window_pattern")


def gpt_oss(header: Header) -> Architecture:
    rope = read_rope(header, interleaved=False)
    windows = read_windows(header, [i % 2 == 0 for i in range(header.count("block_count"))])

    def read_layer(i: int) -> Layer:
        attention = Attention.read(header, i, rope, bias=True, output_bias=True, sinks=True)
        moe = MoE.read(header, i, "post_attention_norm", activation=ACTIVATION, biased=True, up_offset=1.0)
        return replace(attention, mask=AttentionMask(windows[i])), moe

    return decoder(header, read_layer)


GPT_OSS = Family("gpt-oss", gpt_oss, _KEYS)
