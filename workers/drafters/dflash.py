"""The `dflash` files: DFlash; DFlash2, with convolutions and a selector; and DSpark, with a Markov head."""

from dataclasses import replace

from tandem.kernels.interface import Reach
from tandem.workers.drafters.block import BlockDrafter, BlockParts
from tandem.workers.drafters.blueprint import Blueprint, Ends, read_taps
from tandem.workers.drafters.choosers import Chooser, ChooserParts, Markov, Selector
from tandem.workers.drafters.convolved import Convolved
from tandem.workers.models.architecture import Architecture, Branch
from tandem.workers.models.attention import Attention
from tandem.workers.models.feed_forward import FeedForward
from tandem.workers.models.header import Header
from tandem.workers.models.rotary import head_size, read_rotary

_USUAL_LENGTH = 7  # with the anchor, as many rows as the products take for the price of one


def dflash(header: Header, target: Architecture, window: int | None) -> Blueprint:
    _refuse_other_backbones(header)
    (taps, encoder), width = read_taps(header, target), header.count("embedding_length")
    ends, rotary = Ends.read(header, target), read_rotary(header, adjacent_pairs=False)
    spec_type, chooser = _chooser(header, ends)
    mask_token = header.checkpoint.metadata.get("tokenizer.ggml.mask_token_id")
    if not isinstance(mask_token, int) or not 0 <= mask_token < target.vocabulary_size:
        header.refuse(
            f"the drafter's mask token is {mask_token!r:.40}, but the target's run to {target.vocabulary_size - 1}"
        )
    parts = BlockParts(
        encoder=encoder,
        context_norm=header.parameter("enc.output_norm.weight", width),
        mask_token=mask_token,
        embedding_scale=header.number("embedding_scale", 1.0),
        idle_rows=int(not (isinstance(chooser, Markov) and header.setting("sample_from_anchor", True))),
        chooser=chooser,
        token_ids=ends.token_ids,
    )
    longest = header.count("block_size", 16) - parts.idle_rows
    if not longest:
        header.refuse("block_size is 1, which leaves no row to draft")

    def layer(i: int) -> tuple[Branch, ...]:
        attention = Attention.read(header, i, rotary, head_norms=True)
        branches: dict[str, Branch] = {
            "attn": replace(attention, reach=_reach(header, i, window), stores_prompts=True),
            "ffn": FeedForward.read(header, i),
        }
        if header.setting("conv_kernel_size", 0):
            return tuple(Convolved.read(header, f"blk.{i}.{name}", branch) for name, branch in branches.items())
        return tuple(branches.values())

    layers = [layer(i) for i in range(header.count("block_count"))]
    return Blueprint(
        spec_type=spec_type,
        architecture=ends.around(layers, [encoder, parts.context_norm, *chooser.parameters], header, target),
        build=lambda model, loader, plan: BlockDrafter(model, loader, plan, parts),
        usual_length=min(_USUAL_LENGTH, longest),
        longest=longest,
        taps=taps,
        encoder=encoder,
        borrowed=ends.borrowed,
    )


def _refuse_other_backbones(header: Header) -> None:
    """Those that show in tensors are refused as any unclaimed tensor is."""
    usual = {"hidden_activation": "silu", "attention.value_scale": 1, "hyper_connection.count": 0}
    for key, value in (usual | {"attention.kv_lora_rank": 0, "attention.rope_pattern": []}).items():
        if header.setting(key, value) != value:
            header.refuse(f"drafters with {key} = {header.setting(key)!r:.40} are not supported")
    if abs(header.number("attention.scale", head_size(header) ** -0.5) ** 2 * head_size(header) - 1) > 1e-4:
        header.refuse(f"drafters with attention.scale = {header.number('attention.scale'):g} are not supported")


def _chooser(header: Header, ends: Ends) -> tuple[str, ChooserParts]:
    vocabulary, width = ends.embedding.shape
    if header.has("markov_w1.weight"):
        rank = header.shape("markov_w1.weight")[-1]
        header.set_aside("conf_proj.")  # It only says where to cut a draft short.
        vectors = header.parameter("markov_w1.weight", vocabulary, rank)
        return "draft-dspark", Markov((vectors, header.parameter("markov_w2.weight", ends.head.shape[0], rank)))
    if not header.has("selector_hidden.weight"):
        return "draft-dflash", Chooser()
    if ends.token_ids is not None:
        header.refuse("DFlash2 drafters with a reduced vocabulary (d2t) are not supported")
    rank = header.count("selector_rank")
    codebooks = (header.parameter(f"selector_{name}.weight", vocabulary, rank) for name in ("predecessor", "successor"))
    return "draft-dflash2", Selector(
        parameters=(*codebooks, header.parameter("selector_hidden.weight", rank, width)),
        candidates=min(header.count("selector_top_k"), vocabulary),
        logit_scale=header.number("logit_scale", 1.0),
        softcap=header.number("final_logit_softcapping") if header.setting("final_logit_softcapping", 0) else 0,
    )


def _reach(header: Header, layer: int, wanted: int | None) -> Reach:
    """A layer never sees further than it was trained to."""

    def flag(key: str, default: bool) -> bool:
        value = header.setting(key, default)
        if isinstance(value, list) and len(value) != header.count("block_count"):
            header.refuse(f"{key} must list all {header.count('block_count')} layers, not {value!r:.40}")
        return bool(value[layer] if isinstance(value, list) else value)

    slides = header.setting("attention.sliding_window", 0) and flag("attention.sliding_window_pattern", True)
    trained = header.count("attention.sliding_window") if slides else 0
    return Reach(min(filter(None, (trained, wanted)), default=0), flag("attention.causal", False))
