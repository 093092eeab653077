"""Qwen3-Next, and Qwen3.5 to 3.8, dense or MoE. Most layers are Gated DeltaNet, and the others are gated attention."""

from dataclasses import replace

from tandem.workers.layers.attention import Attention
from tandem.workers.layers.base import Sublayer
from tandem.workers.layers.gated_delta_net import GatedDeltaNet
from tandem.workers.layers.mlp import MLP
from tandem.workers.layers.moe import MoE
from tandem.workers.layers.rope import read_rope
from tandem.workers.models.architecture import Architecture, Family, Layer, decoder
from tandem.workers.models.known_keys import GQA_KEYS, MLP_KEYS, MOE_KEYS, Keys
from tandem.workers.weights.header import Header

_KEYS = GQA_KEYS + Keys(
    """nextn_predict_layers full_attention_interval attention.recurrent_layers ssm.conv_kernel ssm.group_count
    ssm.inner_size ssm.state_size ssm.time_step_rank""",
    neutral={"ssm.v_head_reordered": (True,)},  # Ollama writes this key.
)


def qwen35(header: Header) -> Architecture:
    num_layers = count_layers(header)
    recurrent = recurrent_layers(header, num_layers)
    architecture = decoder(header, lambda i: _read_layer(header, i, recurrent[i]), num_layers)
    return replace(architecture, read_mtp_layer=_read_layer)


def _read_layer(header: Header, layer: int, recurrent: bool = False) -> Layer:
    attention: Sublayer
    if recurrent:
        attention = GatedDeltaNet.read(header, layer)
    else:  # On text, M-RoPE is the same as plain RoPE.
        attention = Attention.read(header, layer, read_rope(header, interleaved=False), qk_norm=True, gated=True)
    if header.checkpoint.architecture != "qwen35":
        return attention, MoE.read(header, layer, norm="post_attention_norm", shared=True)
    return attention, MLP.read(header, layer, norm="post_attention_norm")


def count_layers(header: Header) -> int:
    """Return the number of blocks without the MTP blocks at the end, which only a drafter uses."""
    blocks = header.count("block_count")
    mtp_blocks = header.count("nextn_predict_layers") if header.setting("nextn_predict_layers", 0) else 0
    if mtp_blocks >= blocks:
        header.refuse(f"nextn_predict_layers is {mtp_blocks}, which leaves none of the {blocks} blocks to the model")
    if mtp_blocks and not header.has("blk.0.attn_norm.weight"):
        header.refuse("this file holds only an MTP block; give it to -md, beside its model")
    header.ignore(*(f"blk.{block}." for block in range(blocks - mtp_blocks, blocks)))
    return blocks - mtp_blocks


def recurrent_layers(header: Header, num_layers: int) -> list[bool]:
    if listed := header.setting("attention.recurrent_layers", []):
        if not isinstance(listed, list) or len(listed) < num_layers:
            header.refuse(f"attention.recurrent_layers must list all {num_layers} layers, not {listed!r:.40}")
        return listed
    interval = header.count("full_attention_interval", 4)
    return [(i + 1) % interval != 0 for i in range(num_layers)]


QWEN35_MOE_KEYS = _KEYS + MOE_KEYS + Keys("expert_shared_feed_forward_length")
QWEN35 = Family("qwen35", qwen35, _KEYS + MLP_KEYS)
QWEN35_MOE = Family("qwen35moe", qwen35, QWEN35_MOE_KEYS)
QWEN3_NEXT = Family("qwen3next", qwen35, QWEN35_MOE_KEYS + Keys(neutral={"ssm.v_head_reordered": (False,)}))
