"""Qwen3.8-Flash-Next. It has Qwen3.5's layers on gated residual streams, sparse attention and an n-gram embedding."""

import re
from dataclasses import replace

from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS
from tandem.kernels.ops.sparse_attention.interface import BLOCK_TOKENS
from tandem.placement.schema.footprint import ShardSpec
from tandem.workers.layers.base import Sublayer
from tandem.workers.layers.gated_delta_net import GatedDeltaNet
from tandem.workers.layers.gated_residual import GatedConnected, GatedConnection
from tandem.workers.layers.moe import MoE
from tandem.workers.layers.ngram_embedding import NgramEmbedding
from tandem.workers.layers.rope import read_rope
from tandem.workers.layers.sparse_attention import SparseAttention
from tandem.workers.models.architecture import Architecture, Family, Layer, decoder
from tandem.workers.models.known_keys import Keys
from tandem.workers.models.qwen35 import QWEN35_MOE_KEYS, count_layers, recurrent_layers
from tandem.workers.weights.header import Header, WeightSpec

_KEYS = QWEN35_MOE_KEYS + Keys(
    """hyper_connection.count hyper_connection.low_rank attention.compress_ratios attention.indexer.head_count
    attention.indexer.key_length attention.indexer.top_k embedding_length_per_layer_input ple.layers ple.ngram_size
    ple.heads_per_ngram ple.conv_kernel ple.eos_token_id ple.layer_multipliers ple.head_offsets ple.head_vocab_sizes""",
    harmless="ple.image_token_id nextn_shared_target_tensors",  # The second marks an MTP file without an embedding.
)
_LAYER_NORM = re.compile(r"(blk\.\d+\.)(?=(?:attn|ffn)_norm\.weight)|(output_)(?=norm\.weight)")


class _StreamNorms(Header):
    """Answers for each layer norm with the norm of the connection that replaces it, which covers all streams."""

    def __init__(self, header: Header) -> None:
        vars(self).update(vars(header))  # Both track the same unclaimed tensors.

    def has(self, name: str) -> bool:
        return super().has(_LAYER_NORM.sub(r"\g<0>hc_", name))

    def weight(self, name: str, *shape: int, shard: ShardSpec | None = None) -> WeightSpec:
        name, replaced = _LAYER_NORM.subn(r"\g<0>hc_", name)
        return super().weight(name, *((NUM_STREAMS * shape[0],) if replaced else shape), shard=shard)


def qwen4exp(header: Header) -> Architecture:
    header = _StreamNorms(header)
    num_layers = count_layers(header)
    recurrent, final = recurrent_layers(header, num_layers), GatedConnection.read(header, "output_hc", writes=False)
    _check_ratios(header)
    with_ngrams = header.setting("ple.layers", [])
    if with_ngrams not in ([], *([i] for i in range(num_layers))):
        header.refuse(f"ple.layers must list at most one of the {num_layers} layers, not {with_ngrams!r:.40}")

    def read_layer(i: int) -> Layer:
        ngrams = [NgramEmbedding.read(header, i)] if i in with_ngrams else []
        return *ngrams, *_read_layer(header, i, recurrent[i])

    architecture = decoder(header, read_layer, num_layers)
    return replace(
        architecture, final_connection=final, extras=final.weights, read_mtp_layer=_read_layer, routes_by_token=True
    )


def _read_layer(header: Header, layer: int, recurrent: bool = False) -> Layer:
    header = _StreamNorms(header)
    attention: Sublayer
    if recurrent:
        attention = replace(GatedDeltaNet.read(header, layer), sigmoid_gate=True)
    else:
        attention = SparseAttention.read(header, layer, read_rope(header, interleaved=False))
    return (
        GatedConnected(attention, GatedConnection.read(header, f"blk.{layer}.hc_attn")),
        GatedConnected(MoE.read(header, layer, shared=True), GatedConnection.read(header, f"blk.{layer}.hc_ffn")),
    )


def _check_ratios(header: Header) -> None:
    """With a recent transformers, llama.cpp's converter writes 0 for the sparse layers too. They still have an indexer.

    llama.cpp then attends densely, which is not what the model does beyond the indexer's budget.
    """
    ratios = header.setting("attention.compress_ratios", 0)
    if any(each not in (0, BLOCK_TOKENS) for each in (ratios if isinstance(ratios, list) else [ratios])):
        header.refuse(f"attention.compress_ratios is {ratios!r:.40}, and only blocks of {BLOCK_TOKENS} are supported")


QWEN4_EXP = Family("qwen4exp", qwen4exp, _KEYS)
