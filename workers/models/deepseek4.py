"""DeepSeek-V4, as llama.cpp and ds4 store it: latent attention and scored experts, over four streams."""

from dataclasses import replace

from tandem.workers.layers.deepseek_moe import DeepSeekMoE
from tandem.workers.layers.hyper_connection import Connected
from tandem.workers.layers.latent_attention import RATIOS, LatentAttention
from tandem.workers.models.architecture import Architecture, HyperConnection, Sublayer, decoder
from tandem.workers.weights.header import Header


def deepseek4(header: Header) -> Architecture:
    layers, hashed = _own_layers(header), header.count("hash_layer_count") if header.setting("hash_layer_count") else 0
    ratios = header.setting("attention.compress_ratios")
    if not isinstance(ratios, list) or len(ratios) < layers or not set(ratios[:layers]) <= set(RATIOS):
        header.refuse(
            f"attention.compress_ratios must give each of {layers} layers one of {RATIOS}, not {ratios!r:.40}"
        )
    final = HyperConnection.read(header, "output_hc", writes=False)
    architecture = decoder(header, lambda i: read_layer(header, i, ratios[i], by_token=i < hashed), layers)
    return replace(architecture, final_connection=final, extras=final.weights, read_block=read_layer)


def read_layer(header: Header, layer: int, ratio: int = 0, by_token: bool = False) -> tuple[Sublayer, ...]:
    branches: dict[str, Sublayer] = {
        "attn": LatentAttention.read(header, layer, ratio),
        "ffn": DeepSeekMoE.read(header, layer, by_token),
    }
    return tuple(
        Connected(branch, HyperConnection.read(header, f"blk.{layer}.hc_{name}")) for name, branch in branches.items()
    )


def _own_layers(header: Header) -> int:
    """ds4's files announce an MTP block that they neither hold nor count."""
    blocks = header.count("block_count")
    layers = next((i for i in range(blocks) if header.has(f"blk.{i}.nextn.eh_proj.weight")), blocks)
    if layers < blocks and not header.has("blk.0.attn_norm.weight"):
        header.refuse("this file holds only an MTP block; give it to -md, beside its model")
    header.set_aside(*(f"blk.{block}." for block in range(layers, blocks)))
    return layers
