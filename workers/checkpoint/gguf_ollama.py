"""Shows the GGUF files that Ollama's own converter writes under llama.cpp's keys and tensor names.

No key marks such a file, so each rule applies wherever its old name or value is found.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tandem.workers.checkpoint import views
from tandem.workers.checkpoint.storage import StoredTensor

Metadata = dict[str, Any]
Tensors = dict[str, StoredTensor]

# The vision and audio encoders and their projectors lie in the language model's file.
_ENCODERS = ("v.", "a.", "mm.", "model.vision_tower.", "model.audio_tower.", "model.embed_vision.")
_KEYS = {"norm_top_k_prob": "expert_weights_norm", "rope.local.freq_base": "rope.freq_base_swa"}
_BLOCK_TENSOR = re.compile(r"(blk\.\d+\.)(.*)")
_QWEN35_NAMES = {"ssm_dt": "ssm_dt.bias"}
_NAMES = {
    "qwen35": _QWEN35_NAMES,
    "qwen35moe": _QWEN35_NAMES,
    "qwen3next": _QWEN35_NAMES,
    "gemma4": {
        "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
        "layer_scalar": "layer_output_scale.weight",
        "attn_post_norm.weight": "post_attention_norm.weight",
        "ffn_pre_norm.weight": "ffn_norm.weight",
        "ffn_pre_norm_2.weight": "pre_ffw_norm_2.weight",
        **{f"ffn_post_norm{end}.weight": f"post_ffw_norm{end}.weight" for end in ("", "_1", "_2")},
    },
}
_MTP_NORMS = {
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}
_MTP_EXPERT = re.compile(r"mtp\.layers\.0\.mlp\.experts\.(\d{1,9})\.(gate|up|down)_proj\.weight")
_LLAMA3_MARKERS = {128006: "<|start_header_id|>", 128009: "<|eot_id|>"}


def in_llama_cpp_names(metadata: Mapping[str, Any], stored: Mapping[str, StoredTensor]) -> tuple[Metadata, Tensors]:
    family = metadata["general.architecture"]
    keys = {key: value for key, value in metadata.items() if not key.startswith("ollama.")}  # A manifest gives these.
    if family == "clip":  # This is a projector's own file.
        return keys, dict(stored)
    tensors = _renamed({name: each for name, each in stored.items() if not name.startswith(_ENCODERS)}, family)
    for theirs, ours in _KEYS.items():
        if f"{family}.{theirs}" in keys and f"{family}.{ours}" not in keys:
            keys[f"{family}.{ours}"] = keys.pop(f"{family}.{theirs}")
    if down := tensors.get("blk.0.ffn_down_exps.weight"):
        keys.setdefault(f"{family}.expert_feed_forward_length", down.columns)
    if family == "llama" and "llama.attention.head_dim" in keys:
        # Ollama writes width / heads as the rotary dimension, even where the heads have another size.
        keys["llama.rope.dimension_count"] = keys.pop("llama.attention.head_dim")
    if family in ("qwen35", "qwen35moe", "qwen3next"):
        _read_layer_types(keys, family)
        _append_mtp_block(keys, tensors, family)
    _name_tokenizer(keys, family)
    return keys, tensors


def _renamed(tensors: Tensors, family: str) -> Tensors:
    names = _NAMES.get(family, {})
    for name in list(tensors) if names else ():
        match = _BLOCK_TENSOR.fullmatch(name)
        if match and match[2] in names and match[1] + names[match[2]] not in tensors:
            tensors[match[1] + names[match[2]]] = tensors.pop(name)
    return tensors


def _read_layer_types(keys: Metadata, family: str) -> None:
    """Ollama marks a recurrent layer by giving it no KV heads."""
    key = f"{family}.attention.head_count_kv"
    counts = keys.get(key)
    if isinstance(counts, list) and 0 in counts and len(others := set(counts) - {0}) == 1:
        keys.setdefault(f"{family}.attention.recurrent_layers", [count == 0 for count in counts])
        keys[key] = others.pop()


def _append_mtp_block(keys: Metadata, tensors: Tensors, family: str) -> None:
    """Turn `mtp.*` into the block after the last layer."""
    layers = keys.get(f"{family}.block_count")
    if "mtp.fc.weight" not in tensors or not isinstance(layers, int) or f"{family}.nextn_predict_layers" in keys:
        return
    keys |= {f"{family}.block_count": layers + 1, f"{family}.nextn_predict_layers": 1}
    block, experts = {"nextn.eh_proj.weight": tensors.pop("mtp.fc.weight")}, defaultdict[str, dict[int, Any]](dict)
    for name in [name for name in tensors if name.startswith("mtp.")]:
        if name in _MTP_NORMS:  # The converter adds Qwen's 1 only to the norms whose names end in `_norm.weight`.
            norm = tensors.pop(name)
            block[_MTP_NORMS[name]] = views.computed(norm.info.shape, lambda weight: weight + 1, norm)
        elif match := _MTP_EXPERT.fullmatch(name):
            experts[match[2]][int(match[1])] = tensors.pop(name)
        elif name.startswith("mtp.layers.0."):
            block[name.removeprefix("mtp.layers.0.")] = tensors.pop(name)
    for part, each in experts.items():
        block[f"ffn_{part}_exps.weight"] = views.stack([each[number] for number in sorted(each)])
    tensors |= {f"blk.{layers}.{name}": tensor for name, tensor in block.items()}


def _name_tokenizer(keys: Metadata, family: str) -> None:
    """Ollama chooses these tokenizers by the family, so its files name them wrongly or not at all."""
    model, pre, tokens = (keys.get(f"tokenizer.ggml.{name}") for name in ("model", "pre", "tokens"))
    if model == "llama" and pre == "gemma4":
        keys |= {"tokenizer.ggml.model": "gemma4", "ollama.renderer": "gemma4"}
    elif model == "gpt2" and pre in (None, "default") and isinstance(tokens, list):
        if family in ("qwen2", "qwen3", "qwen3moe", "qwen3next"):
            keys["tokenizer.ggml.pre"] = "qwen2"
        elif all(tokens[index : index + 1] == [marker] for index, marker in _LLAMA3_MARKERS.items()):
            keys["tokenizer.ggml.pre"] = "llama-bpe"
