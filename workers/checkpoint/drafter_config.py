"""Translates the config.json of a DFlash, DFlash2, DSpark or EAGLE-3 drafter, apart from its layer sizes.

z-lab and SpecForge keep the sizes at the top level and nest the rest. The speculators library does the reverse.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from tandem.workers.checkpoint.hf_keys import Unsupported

_Index = Annotated[int, msgspec.Meta(ge=0)]
_Count = Annotated[int, msgspec.Meta(gt=0)]

_SLIDING = "sliding_attention"
_SELECTOR_DEFAULTS = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
_SPECULATORS_BLOCK = {"block_size": 8, "input_embedding_scale": 1.0}  # speculators omits Gemma's embedding scale.
_SPECULATORS_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash": _SPECULATORS_BLOCK,
    "dflash2": {**_SPECULATORS_BLOCK, "sliding_window_non_causal": True, **_SELECTOR_DEFAULTS},
    "dspark": {**_SPECULATORS_BLOCK, "markov_rank": 256, "sample_from_anchor": False},
    "eagle3": {},
}
# Any other value changes the computation, sometimes without a tensor to show for it.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "speculators_model_type": tuple(_SPECULATORS_DEFAULTS),
    "projector_type": ("dspark",),
    "markov_head_type": ("vanilla",),
    "attention_mode": ("gqa",),
    "rope_is_neox_style": (True,),
    "no_rope_layers": ([],),
    "fc_norm": (False,),
    "norm_output": (False,),
    "use_aux_hidden_state": (True,),
}


@dataclass(frozen=True)
class DrafterConfig:
    architecture: str
    sizes: dict[str, Any]  # They look like the config.json of a model without a sliding window.
    keys: dict[str, Any]  # These are GGUF keys without the architecture's prefix.
    mask_token: int | None = None
    unused: tuple[str, ...] = ()  # These tensors are only copies of the target's.


class _EagleConfig(msgspec.Struct):
    use_aux_hidden_state: bool = True
    eagle_aux_hidden_state_layer_ids: list[_Index] | None = None


class _Options(msgspec.Struct):
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=1024)]
    hidden_size: _Count
    vocab_size: _Count
    draft_vocab_size: _Count | None = None
    layer_types: list[str] | None = None
    use_sliding_window: bool | None = None
    max_window_layers: int = 28
    sliding_window: _Count | None = None
    use_swa: bool = False
    swa_window_size: _Count | None = None
    # These belong to the DFlash family.
    target_layer_ids: list[_Index] | None = None
    aux_hidden_state_layer_ids: list[_Index] | None = None
    mask_token_id: _Index | None = None
    block_size: _Count = 16
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool = False
    has_embed_tokens: bool = True
    input_embedding_scale: float | None = None
    attention_value_scale: float | None = None
    output_multiplier: float | None = None
    final_logit_softcapping: float | None = None
    conv_kernel_size: _Count | None = None
    conv_group_size: _Count | None = None
    selector_rank: _Count | None = None
    selector_top_k: _Count | None = None
    markov_rank: _Index = 0
    sample_from_anchor: bool | None = None
    # These belong to EAGLE-3.
    eagle_aux_hidden_state_layer_ids: list[_Index] | None = None
    eagle_config: _EagleConfig | None = None
    target_hidden_size: _Count | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False


DRAFTER_KEYS = frozenset([*_Options.__struct_fields__, *_SUPPORTED_VALUES])


def read_drafter_config(raw: dict[str, Any]) -> DrafterConfig | None:
    """Return None if the config.json is not a drafter's."""
    kind = raw.get("speculators_model_type")
    if kind is None and not raw.keys() & {"dflash_config", "target_layer_ids", "draft_vocab_size"}:
        return None
    given = dict(_SPECULATORS_DEFAULTS.get(str(kind), {}))
    for part in (raw, raw.get("transformer_layer_config"), raw.get("dflash_config")):
        given |= {key: value for key, value in msgspec.convert(part or {}, dict[str, Any]).items() if value is not None}
    for key, supported in _SUPPORTED_VALUES.items():
        if key in given and given[key] not in supported:
            raise Unsupported(f"{key} {given[key]!r}")
    options = msgspec.convert(given, _Options, strict=False)
    sizes = given | {"use_sliding_window": False}
    if kind == "eagle3" or not (kind or given.keys() & {"dflash_config", "target_layer_ids", "mask_token_id"}):
        return _eagle3(options, sizes)
    return _dflash(options, sizes)


def _dflash(options: _Options, sizes: dict[str, Any]) -> DrafterConfig:
    # The first list names the layers that the hidden states enter, and the second names the layers that they leave.
    aux_layers = options.aux_hidden_state_layer_ids or [layer + 1 for layer in options.target_layer_ids or []]
    if not aux_layers or options.mask_token_id is None:
        raise Unsupported(f"a DFlash drafter without {'mask_token_id' if aux_layers else 'target_layer_ids'}")
    keys = _window_keys(options) | {
        "target_layers": aux_layers,
        "block_size": options.block_size,
        "attention.causal": _causality(options),
        "attention.value_scale": options.attention_value_scale,
        "embedding_scale": options.input_embedding_scale,
        "logit_scale": options.output_multiplier,
        "final_logit_softcapping": options.final_logit_softcapping or None,
        "sample_from_anchor": options.sample_from_anchor,
        **{key: getattr(options, key) for key in _SELECTOR_DEFAULTS},
    }
    unused = [] if options.has_embed_tokens else ["token_embd.weight"]
    if options.markov_rank:
        keys["sample_from_anchor"] = options.sample_from_anchor is not False
        if options.draft_vocab_size in (None, options.vocab_size):
            unused.append("output.weight")
    return DrafterConfig("dflash", sizes, keys, options.mask_token_id, tuple(unused))


def _eagle3(options: _Options, sizes: dict[str, Any]) -> DrafterConfig:
    if options.num_hidden_layers != 1:
        raise Unsupported(f"an EAGLE-3 drafter of {options.num_hidden_layers} layers")
    if options.eagle_config and not options.eagle_config.use_aux_hidden_state:
        raise Unsupported("use_aux_hidden_state False")
    output_layers = options.eagle_config.eagle_aux_hidden_state_layer_ids if options.eagle_config else None
    keys = {
        # Without a list the key is left out, and the layers then depend on the target's depth.
        "target_layers": options.eagle_aux_hidden_state_layer_ids
        or [layer + 1 for layer in output_layers or []]
        or None,
        "target_hidden_size": options.target_hidden_size or options.hidden_size,
        "norm_before_residual": options.norm_before_residual,
        "norm_before_fc": options.norm_before_fc,
        "attention.causal": options.is_causal,
        "final_logit_softcapping": options.final_logit_softcapping,
    }
    return DrafterConfig("eagle3", sizes, _window_keys(options) | keys)


def _sliding_layers(options: _Options) -> list[bool]:
    layers = range(options.num_hidden_layers)
    if options.use_swa or not options.layer_types:
        first = options.max_window_layers if options.use_sliding_window else len(layers)
        return [options.use_swa or layer >= first for layer in layers]
    if len(options.layer_types) != len(layers):
        raise Unsupported(f"a layer_types list of {len(options.layer_types)} for {len(layers)} layers")
    return [kind == _SLIDING for kind in options.layer_types]


def _window_keys(options: _Options) -> dict[str, Any]:
    window, sliding = options.swa_window_size or options.sliding_window, _sliding_layers(options)
    if not window or not any(sliding) or (options.use_sliding_window is False and not options.use_swa):
        return {}
    return {"attention.sliding_window": window, "attention.sliding_window_pattern": sliding}


def _causality(options: _Options) -> bool | list[bool]:
    """Unless the file says otherwise, sliding layers are trained causal inside a block, and full layers are not."""
    for stated in (options.is_causal, options.causal):
        if stated is not None:
            return stated
    causal = [sliding and not options.sliding_window_non_causal for sliding in _sliding_layers(options)]
    return causal if len(set(causal)) > 1 else causal[0]
