"""The folders of Gemma 4, dense or MoE, and of its assistant."""

from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np

from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.documents import read_json
from tandem.workers.checkpoint.hf_config import (
    Count,
    HFModelType,
    LayerCount,
    Positive,
    Settings,
    Translation,
    check_layer_types,
    decoder_settings,
)
from tandem.workers.checkpoint.hf_keys import Neutral, Unsupported, check_rope_keys
from tandem.workers.checkpoint.storage import StoredTensor
from tandem.workers.checkpoint.tensor_names import LLAMA_NAMES, TensorNames, expert_names

_SLIDING, _FULL = "sliding_attention", "full_attention"
_NOT_ROTATED = 1e30  # GGUF stops a frequency by dividing it by this.
_NAMES = TensorNames(
    model={
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "pre_projection": "nextn.pre_projection",
        "post_projection": "nextn.post_projection",
        "masked_embedding.centroids": "masked_embd_centroids",
        "masked_embedding.token_ordering": "masked_embd_ordering",
    },
    layer={
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        **{f"post_feedforward_layernorm{branch}": f"post_ffw_norm{branch}" for branch in ("", "_1", "_2")},
        "layer_scalar": "layer_output_scale.weight",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        **expert_names("experts"),
        **expert_names("moe.experts"),  # Some quantisers write vLLM's name for the module.
    },
    towers=("vision_tower.", "vision_embedder.", "embed_vision.", "audio_tower.", "embed_audio."),
)

_HeadDim = Annotated[int, msgspec.Meta(gt=0, le=1 << 16)]
_Optional = Annotated[int, msgspec.Meta(ge=0)] | None


class _Heads(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: _HeadDim | None = None
    num_key_value_heads: Count | None = None


class _Rope(msgspec.Struct):
    rope_theta: Annotated[float, msgspec.Meta(ge=1, lt=3e38)]
    rope_type: str = "default"
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: Annotated[float, msgspec.Meta(ge=1, le=1e6)] = 1.0


class _Config(msgspec.Struct):
    num_hidden_layers: LayerCount
    head_dim: _HeadDim = 256
    num_key_value_heads: Count = 4
    layer_types: list[str] | None = None
    sliding_window: Count = 512
    rope_parameters: dict[str, dict[str, Any]] | None = None
    # Google's files describe the global layers by the first two keys. Newer transformers writes the third instead.
    global_head_dim: _HeadDim = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[int, _Heads] | None = None
    attention_k_eq_v: bool = False
    final_logit_softcapping: Positive | None = None
    hidden_size_per_layer_input: _Optional = 0
    num_kv_shared_layers: _Optional = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None
    expert_intermediate_size: Count | None = None  # This is the first release's spelling.


class _Gemma4(HFModelType):
    # The per-layer table's shape shows its vocabulary.
    read_keys = frozenset([*_Config.__struct_fields__, "text_config", "vocab_size_per_layer_input"])
    neutral_keys: ClassVar[Neutral] = {"hidden_activation": ("gelu_pytorch_tanh",)}
    names = LLAMA_NAMES | _NAMES

    def settings(self, config: dict[str, Any], folder: Path) -> Settings:
        own = msgspec.convert(config, _Config, strict=False, str_keys=True)
        if config.get("rope_scaling"):
            raise Unsupported("rope_scaling for Gemma 4")
        sliding = _sliding_layers(own)
        head_dims, kv_heads = _heads(own, sliding)
        local_rope, global_rope = _ropes(own)
        # This family's own keys replace these.
        settings = decoder_settings(config | {"layer_types": None, "rope_parameters": None, "hidden_act": "silu"})
        settings.keys |= {
            "attention.sliding_window": own.sliding_window,
            "attention.sliding_window_pattern": sliding,
            "attention.head_count_kv": kv_heads if len(set(kv_heads)) > 1 else kv_heads[0],
            "rope.freq_base": global_rope.rope_theta,
            "rope.freq_base_swa": local_rope.rope_theta,
            "final_logit_softcapping": own.final_logit_softcapping,
            "embedding_length_per_layer_input": own.hidden_size_per_layer_input or None,
            "attention.shared_kv_layers": own.num_kv_shared_layers or None,
        }
        if own.use_double_wide_mlp and (inner := settings.keys["feed_forward_length"]):
            first_shared = len(sliding) - (own.num_kv_shared_layers or 0)
            settings.keys["feed_forward_length"] = [inner * (1 + (i >= first_shared)) for i in range(len(sliding))]
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            settings.keys |= {key: head_dims[False], f"{key}_swa": head_dims[True]}
        if own.enable_moe_block:
            settings.keys |= {
                "expert_count": own.num_experts,
                "expert_used_count": own.top_k_experts,
                "expert_feed_forward_length": own.moe_intermediate_size or own.expert_intermediate_size,
            }
        if global_rope.rope_type == "proportional":
            settings.rope_freqs = np.full(head_dims[False] // 2, _NOT_ROTATED, np.float32)
            settings.rope_freqs[: int(global_rope.partial_rotary_factor * head_dims[False] // 2)] = global_rope.factor
        generation = read_json(folder / "generation_config.json", optional=True)
        settings.tokenizer_keys["suppress_tokens"] = generation.get("suppress_tokens")
        return settings

    def convert(self, tensors: dict[str, StoredTensor], config: Translation) -> dict[str, StoredTensor]:
        """The family goes by the tensors where transformers goes by config.json, so the two must agree."""
        own = msgspec.convert(config.text_config, _Config, strict=False, str_keys=True)
        for layer, sliding in enumerate(_sliding_layers(own)):
            at = f"blk.{layer}."
            if f"{at}attn_k.weight" not in tensors:  # The family names the missing tensor.
                continue
            for name, key, wanted in (
                ("attn_v.weight", "attention_k_eq_v", sliding or not own.attention_k_eq_v),
                ("ffn_gate_inp.weight", "enable_moe_block", own.enable_moe_block),
                ("ffn_down_exps.scale", "enable_moe_block", own.enable_moe_block),
            ):
                if (at + name in tensors) != wanted:
                    found = f"it {'lacks' if wanted else 'has'} {at}{name}"
                    raise CheckpointError(f"{found}, but its config.json has {key} {getattr(own, key)}")
        return tensors


class _Assistant(_Gemma4):
    # The last three describe clusters of tokens, by which the assistants of E2B and E4B may skip most of their head.
    read_keys = _Gemma4.read_keys | {
        "backbone_hidden_size",
        *("use_ordered_embeddings", "num_centroids", "centroid_intermediate_top_k"),
    }

    def settings(self, config: dict[str, Any], folder: Path) -> Settings:
        if config.get("use_double_wide_mlp"):
            raise Unsupported("an assistant with use_double_wide_mlp")
        settings = super().settings(config, folder)
        settings.keys["embedding_length_out"] = config.get("backbone_hidden_size")
        return settings


def _sliding_layers(own: _Config) -> list[bool]:
    """As in transformers, the last layer is global whatever the list says."""
    layer_types = own.layer_types or [_SLIDING if (i + 1) % 6 else _FULL for i in range(own.num_hidden_layers)]
    check_layer_types(layer_types, own.num_hidden_layers, _SLIDING, _FULL)
    return [*(kind == _SLIDING for kind in layer_types[:-1]), False]


def _heads(own: _Config, sliding: list[bool]) -> tuple[dict[bool, int], list[int]]:
    """Return the head size of sliding (True) and global layers, and each layer's number of KV heads."""
    overrides = own.per_layer_config
    if overrides is None:
        global_heads = _Heads(own.global_head_dim, own.num_global_key_value_heads if own.attention_k_eq_v else None)
        overrides = {layer: global_heads for layer, slides in enumerate(sliding) if not slides}
    head_dims, kv_heads = dict[bool, int](), []
    for layer, slides in enumerate(sliding):
        heads = overrides.get(layer, _Heads())
        head_dim = heads.head_dim or own.head_dim
        if head_dims.setdefault(slides, head_dim) != head_dim:
            raise Unsupported("a per_layer_config that gives layers of one type different head sizes")
        kv_heads.append(heads.num_key_value_heads or own.num_key_value_heads)
    return {True: own.head_dim} | head_dims, kv_heads


def _ropes(own: _Config) -> tuple[_Rope, _Rope]:
    """Return the RoPE of the sliding layers and that of the global ones."""
    if own.rope_parameters is None:
        return _Rope(1e4), _Rope(1e6, "proportional", 0.25)
    ropes = []
    for kind, rope_types in ((_SLIDING, ["default"]), (_FULL, ["default", "proportional"])):
        given = own.rope_parameters.get(kind, {})
        if (rope_type := given.get("rope_type", "default")) not in rope_types:
            raise Unsupported(f"rope_type {rope_type!r:.40} for {kind}")
        check_rope_keys(given, _Rope.__struct_fields__ if rope_type == "proportional" else ("rope_type", "rope_theta"))
        ropes.append(msgspec.convert(given, _Rope, strict=False))
    return ropes[0], ropes[1]


_DEFAULTS = {"tie_word_embeddings": True, "hidden_size_per_layer_input": 256}
_UNIFIED_DEFAULTS = {"tie_word_embeddings": True, "sliding_window": 1024}  # The 12B model has no vision tower.
TYPES: dict[str, HFModelType] = {
    **dict.fromkeys(("gemma4", "gemma4_text"), _Gemma4("gemma4", _DEFAULTS)),
    **dict.fromkeys(("gemma4_unified", "gemma4_unified_text"), _Gemma4("gemma4", _UNIFIED_DEFAULTS)),
    "gemma4_assistant": _Assistant("gemma4-assistant", _DEFAULTS),
    "gemma4_unified_assistant": _Assistant("gemma4-assistant", _UNIFIED_DEFAULTS),
}
