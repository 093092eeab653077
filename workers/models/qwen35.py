"""Qwen3.5 to 3.8, dense or with experts: Gated DeltaNet, with gated attention in some layers."""

from dataclasses import replace

from tandem.workers.models.architecture import Architecture, Branch, decoder
from tandem.workers.models.attention import Attention
from tandem.workers.models.delta_net import DeltaNet
from tandem.workers.models.experts import Mixture
from tandem.workers.models.feed_forward import FeedForward
from tandem.workers.models.header import Header
from tandem.workers.models.rotary import read_rotary


def qwen35(header: Header) -> Architecture:
    # On text, rotation by several axes comes to the plain kind.
    rotary, layers = read_rotary(header, adjacent_pairs=False), _own_layers(header)
    recurrent = _recurrent_layers(header, layers)

    def layer(i: int) -> tuple[Branch, ...]:
        mixer = (
            DeltaNet.read(header, i)
            if i < layers and recurrent[i]
            else Attention.read(header, i, rotary, head_norms=True, gated=True)
        )
        if header.checkpoint.architecture == "qwen35moe":
            return mixer, Mixture.read(header, i, norm="post_attention_norm", shared=True)
        return mixer, FeedForward.read(header, i, norm="post_attention_norm")

    return replace(decoder(header, layer, layers), read_block=layer)


def _own_layers(header: Header) -> int:
    """The blocks after them are a drafter (MTP), which has no part in the model's output."""
    blocks = header.count("block_count")
    drafting = header.count("nextn_predict_layers") if header.setting("nextn_predict_layers", 0) else 0
    if drafting >= blocks:
        header.refuse(f"nextn_predict_layers is {drafting}, which leaves none of the {blocks} blocks to the model")
    for block in range(blocks - drafting, blocks):
        header.set_aside(f"blk.{block}.")
    return blocks - drafting


def _recurrent_layers(header: Header, layers: int) -> list[bool]:
    if listed := header.setting("attention.recurrent_layers", []):
        if not isinstance(listed, list) or len(listed) < layers:
            header.refuse(f"attention.recurrent_layers must list all {layers} layers, not {listed!r:.40}")
        return listed
    interval = header.count("full_attention_interval", 4)
    return [(i + 1) % interval != 0 for i in range(layers)]
