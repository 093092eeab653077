"""The `dflash` files: DFlash; DFlash2, with convolutions and a selector; and DSpark, with a Markov head.

Their layers are Qwen3's or, with hyper-connections, DeepSeek-V4's.
"""

from dataclasses import replace

from tandem.kernels.ops.attention.interface import AttentionMask
from tandem.workers.draft_models.block_conv import Convolved
from tandem.workers.draft_models.spec import DrafterSpec, Ends, read_taps
from tandem.workers.drafters.block import BlockConfig, BlockDrafter
from tandem.workers.drafters.heads import DraftHead, DraftHeadSpec, MarkovHeadSpec, SelectorHeadSpec
from tandem.workers.layers.attention import Attention
from tandem.workers.layers.hyper_connection import Connected
from tandem.workers.layers.latent_attention import LatentAttention
from tandem.workers.layers.mlp import MLP
from tandem.workers.layers.rope import head_size, read_rope
from tandem.workers.models import deepseek4
from tandem.workers.models.architecture import Architecture, HyperConnection, Sublayer, read_logit_cap
from tandem.workers.weights.header import Header

_USUAL_LENGTH = 7  # with the anchor, as many rows as the products take for the price of one


def dflash(header: Header, target: Architecture, window: int | None) -> DrafterSpec:
    _refuse_other_backbones(header)
    (taps, encoder), width = read_taps(header, target), header.count("embedding_length")
    ends = Ends.read(header, target)
    spec_type, chooser = _chooser(header, ends)
    mask_token = header.checkpoint.metadata.get("tokenizer.ggml.mask_token_id")
    if not isinstance(mask_token, int) or not 0 <= mask_token < target.vocabulary_size:
        header.refuse(
            f"the drafter's mask token is {mask_token!r:.40}, but the target's run to {target.vocabulary_size - 1}"
        )
    # A stated scale is the whole factor: llama.cpp's converter puts Gemma's there.
    borrowed_scale = target.embedding_scale if ends.embedding.name in ends.borrowed else 1.0
    parts = BlockConfig(
        encoder=encoder,
        context_norm=header.parameter("enc.output_norm.weight", width),
        mask_token=mask_token,
        embedding_scale=header.number("embedding_scale", borrowed_scale),
        logit_scale=header.number("logit_scale", 1.0),
        logit_cap=read_logit_cap(header),
        first_draft_index=int(not (isinstance(chooser, MarkovHeadSpec) and header.setting("sample_from_anchor", True))),
        head=chooser,
        token_ids=ends.token_ids,
    )
    longest = header.count("block_size", 16) - parts.first_draft_index
    if not longest:
        header.refuse("block_size is 1, which leaves no row to draft")
    extras = [encoder, parts.context_norm, *chooser.weights]
    read_layer, final = _qwen_layer, None
    if header.setting("hyper_connection.count", 0):
        read_layer, final = _deepseek_layer, HyperConnection.read(header, "output_hc", writes=False)
        extras += final.weights
    layers = [read_layer(header, i, _reach(header, i, window)) for i in range(header.count("block_count"))]
    return DrafterSpec(
        spec_type=spec_type,
        architecture=replace(ends.around(layers, extras, header, target), final_connection=final),
        build=lambda model, loader, plan: BlockDrafter(model, loader, plan, parts),
        default_length=min(_USUAL_LENGTH, longest),
        max_length=longest,
        aux_layers=taps,
        encoder=encoder,
        borrowed=ends.borrowed,
    )


def _qwen_layer(header: Header, layer: int, mask: AttentionMask) -> tuple[Sublayer, ...]:
    attention = Attention.read(header, layer, read_rope(header, adjacent_pairs=False), head_norms=True)
    branches: dict[str, Sublayer] = {
        "attn": replace(attention, mask=mask, stores_prompts=True),
        "ffn": MLP.read(header, layer),
    }
    if header.setting("conv_kernel_size", 0):
        return tuple(Convolved.read(header, f"blk.{layer}.{name}", branch) for name, branch in branches.items())
    return tuple(branches.values())


def _deepseek_layer(header: Header, layer: int, mask: AttentionMask) -> tuple[Sublayer, ...]:
    first, *others = deepseek4.read_layer(header, layer)
    assert isinstance(first, Connected) and isinstance(first.inner, LatentAttention)
    attention = replace(first.inner, window=mask.window or first.inner.window, causal=mask.causal)
    return replace(first, inner=attention), *others


def _refuse_other_backbones(header: Header) -> None:
    """Those that show in tensors are refused as any unclaimed tensor is."""
    usual = {"hidden_activation": "silu", "attention.value_scale": 1, "hyper_connection.single_pass": False}
    for key, value in (usual | {"attention.kv_lora_rank": 0, "attention.rope_pattern": []}).items():
        if header.setting(key, value) != value:
            header.refuse(f"drafters with {key} = {header.setting(key)!r:.40} are not supported")
    if abs(header.number("attention.scale", head_size(header) ** -0.5) ** 2 * head_size(header) - 1) > 1e-4:
        header.refuse(f"drafters with attention.scale = {header.number('attention.scale'):g} are not supported")


def _chooser(header: Header, ends: Ends) -> tuple[str, DraftHeadSpec]:
    vocabulary, width = ends.embedding.shape
    if header.has("markov_w1.weight"):
        rank = header.shape("markov_w1.weight")[-1]
        header.set_aside("conf_proj.")  # It only says where to cut a draft short.
        vectors = header.parameter("markov_w1.weight", vocabulary, rank)
        return "draft-dspark", MarkovHeadSpec((vectors, header.parameter("markov_w2.weight", ends.head.shape[0], rank)))
    if not header.has("selector_hidden.weight"):
        return "draft-dflash", DraftHead()
    if ends.token_ids is not None:
        header.refuse("DFlash2 drafters with a reduced vocabulary (d2t) are not supported")
    rank = header.count("selector_rank")
    codebooks = (header.parameter(f"selector_{name}.weight", vocabulary, rank) for name in ("predecessor", "successor"))
    return "draft-dflash2", SelectorHeadSpec(
        weights=(*codebooks, header.parameter("selector_hidden.weight", rank, width)),
        candidates=min(header.count("selector_top_k"), vocabulary),
    )


def _reach(header: Header, layer: int, wanted: int | None) -> AttentionMask:
    """A layer never sees further than it was trained to."""

    def flag(key: str, default: bool) -> bool:
        value = header.setting(key, default)
        if isinstance(value, list) and len(value) != header.count("block_count"):
            header.refuse(f"{key} must list all {header.count('block_count')} layers, not {value!r:.40}")
        return bool(value[layer] if isinstance(value, list) else value)

    slides = header.setting("attention.sliding_window", 0) and flag("attention.sliding_window_pattern", True)
    trained = header.count("attention.sliding_window") if slides else 0
    # Among full layers, the authors train sliding ones causal inside a block. The converter has no key for that.
    pattern = header.setting("attention.sliding_window_pattern", True)
    causal = flag("attention.causal", bool(slides) and isinstance(pattern, list) and not all(pattern))
    return AttentionMask(min(filter(None, (trained, wanted)), default=0), causal)
