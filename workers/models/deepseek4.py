"""DeepSeek-V4, as llama.cpp and ds4 store it. It has latent attention, MoE and hyper-connections in every layer."""

from dataclasses import replace

from tandem.workers.layers.deepseek_moe import DeepSeekMoE
from tandem.workers.layers.hyper_connection import HyperConnected, HyperConnection
from tandem.workers.layers.latent_attention import COMPRESS_RATIOS, LatentAttention
from tandem.workers.models.architecture import Architecture, Family, Layer, decoder
from tandem.workers.models.known_keys import COMMON_KEYS, MOE_KEYS, Keys
from tandem.workers.weights.header import Header

_KEYS = (COMMON_KEYS + MOE_KEYS) + Keys(
    """attention.compress_ratios attention.compress_rope_freq_base attention.sliding_window attention.q_lora_rank
    attention.output_group_count attention.output_lora_rank attention.indexer.head_count attention.indexer.key_length
    attention.indexer.top_k expert_gating_func expert_shared_count expert_weights_norm expert_weights_scale
    swiglu_clamp_exp swiglu_clamp_shexp hash_layer_count hyper_connection.count hyper_connection.epsilon
    hyper_connection.sinkhorn_iterations""",
    harmless="nextn_predict_layers mtp_layer_count checkpoint_variant dspark*",  # ds4's DSpark reader takes the last.
    neutral={"hyper_connection.single_pass": (False,)},
)


def deepseek4(header: Header) -> Architecture:
    layers = _count_layers(header)
    hashed = header.count("hash_layer_count") if header.setting("hash_layer_count") else 0
    ratios = header.setting("attention.compress_ratios")
    if not isinstance(ratios, list) or len(ratios) < layers or not set(ratios[:layers]) <= set(COMPRESS_RATIOS):
        header.refuse(
            f"attention.compress_ratios must give each of {layers} layers one of {COMPRESS_RATIOS}, not {ratios!r:.40}"
        )
    final = HyperConnection.read(header, "output_hc", writes=False)
    architecture = decoder(header, lambda i: read_layer(header, i, ratios[i], hash_routing=i < hashed), layers)
    return replace(
        architecture, final_connection=final, extras=final.weights, read_mtp_layer=read_layer, routes_by_token=True
    )


def read_layer(header: Header, layer: int, ratio: int = 0, hash_routing: bool = False) -> Layer:
    attention, moe = LatentAttention.read(header, layer, ratio), DeepSeekMoE.read(header, layer, hash_routing)
    return (
        HyperConnected(attention, HyperConnection.read(header, f"blk.{layer}.hc_attn")),
        HyperConnected(moe, HyperConnection.read(header, f"blk.{layer}.hc_ffn")),
    )


def _count_layers(header: Header) -> int:
    """Return the number of blocks before the MTP block.

    The tensors decide, since ds4 announces a block that it omits.
    """
    blocks = header.count("block_count")
    layers = next((i for i in range(blocks) if header.has(f"blk.{i}.nextn.eh_proj.weight")), blocks)
    if (layers < blocks or header.has("mtp.0.attn_norm.weight")) and not header.has("blk.0.attn_norm.weight"):
        header.refuse("this file holds only an MTP block; give it to -md, beside its model")
    # A folder keeps its MTP or DSpark drafter under the prefix `mtp.`.
    header.ignore("mtp.", *(f"blk.{block}." for block in range(layers, blocks)))
    return layers


DEEPSEEK4 = Family("deepseek4", deepseek4, _KEYS)
