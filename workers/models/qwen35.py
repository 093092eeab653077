"""Qwen3.5 to 3.8, dense or with experts: Gated DeltaNet, with gated attention in some layers."""

from dataclasses import replace

from tandem.workers.layers.attention import Attention
from tandem.workers.layers.gated_delta_net import GatedDeltaNet
from tandem.workers.layers.mlp import MLP
from tandem.workers.layers.moe import MoE
from tandem.workers.layers.rope import read_rope
from tandem.workers.models.architecture import Architecture, Sublayer, decoder
from tandem.workers.weights.header import Header


def qwen35(header: Header) -> Architecture:
    layers = _own_layers(header)
    recurrent = _recurrent_layers(header, layers)
    return replace(decoder(header, lambda i: _read_layer(header, i, recurrent[i]), layers), read_block=_read_layer)


def _read_layer(header: Header, layer: int, recurrent: bool = False) -> tuple[Sublayer, ...]:
    mixer: Sublayer
    if recurrent:
        mixer = GatedDeltaNet.read(header, layer)
    else:  # On text, rotation by several axes comes to the plain kind.
        mixer = Attention.read(header, layer, read_rope(header, adjacent_pairs=False), head_norms=True, gated=True)
    if header.checkpoint.architecture == "qwen35moe":
        return mixer, MoE.read(header, layer, norm="post_attention_norm", shared=True)
    return mixer, MLP.read(header, layer, norm="post_attention_norm")


def _own_layers(header: Header) -> int:
    """The blocks after them are a drafter (MTP), which has no part in the model's output."""
    blocks = header.count("block_count")
    drafting = header.count("nextn_predict_layers") if header.setting("nextn_predict_layers", 0) else 0
    if drafting >= blocks:
        header.refuse(f"nextn_predict_layers is {drafting}, which leaves none of the {blocks} blocks to the model")
    if drafting and not header.has("blk.0.attn_norm.weight"):
        header.refuse("this file holds only an MTP block; give it to -md, beside its model")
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
