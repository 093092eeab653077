"""The folders of Qwen3.8-Flash-Next, with their MTP block."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from tandem.workers.checkpoint import views
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.hf_config import Count, HFModelType, Settings, Translation
from tandem.workers.checkpoint.hf_keys import Neutral, Unsupported
from tandem.workers.checkpoint.storage import StoredTensor
from tandem.workers.checkpoint.tensor_names import TensorNames
from tandem.workers.models.hf.qwen35 import Qwen35

_TABLE_PART = re.compile(r".*\.ple_embedding\.ngram_embedding\.(?:shard_(\d{1,9})\.weight|weight|(weight_scale))")
_TABLE = "ngram_table"  # Without `.weight`, an FP8 table is not taken for a quantised matmul's matrix.
_HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
_MAX_HASH_CONSTANTS = 4096
_SPARSE = (
    "indexed_attention",
    "qwen_sparse_attention",
)  # transformers has used both for full_attention.


def _connection(module: str, stem: str) -> dict[str, str]:
    parts = dict(hc_norm="norm", input_mix_weight_down="down", input_mix_weight_up="up", block_inject_weight="inject")
    return {f"{module}.{theirs}": f"{stem}_{ours}" for theirs, ours in parts.items()}


_NAMES = TensorNames(
    model={
        _TABLE: "per_layer_token_embd.weight",
        **_connection("hyper_connection_mixer", "output_hc"),
        **_connection("mtp.hyper_connection_mixer", "mtp.0.nextn.hc_head"),
        "mtp.fc_embedding": "mtp.0.nextn.e_proj",
        "mtp.fc_hidden": "mtp.0.nextn.h_proj",
    },
    layer={
        **_connection("attn_hyper_connection", "hc_attn"),
        **_connection("mlp_hyper_connection", "hc_ffn"),
        "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
        **{f"self_attn.indexer.{name}_layernorm": f"indexer.{name}_norm" for name in "qk"},
        **{f"ple.{name}_proj": f"ple_{name}" for name in ("key", "value")},
        **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
        **{f"ple.ple_embedding.{name}": key for name, key in _HASH_KEYS.items()},
    },
)


class _Config(msgspec.Struct):
    indexer_n_heads: Count
    indexer_head_dim: Count
    indexer_budget: Count
    indexer_compress_ratio: Count
    output_gate_type: str | None = None
    hc_count: Count = 4
    hc_lowrank: Count = 320
    ple_layer_ids: list[Count] | None = None  # They count from 1.
    ple_conv_kernel_size: Count = 4
    ngram_size: Count = 3
    heads_per_ngram: Count = 8
    eos_token_id: int | list[int] | None = None


class _Qwen4Exp(Qwen35):
    # The last few only say how the table and its hash were made, which the tensors show.
    read_keys = Qwen35.read_keys | {
        *_Config.__struct_fields__,
        *("ple_embed_dim", "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "split_ngram_parts"),
        *("seed", "number_of_conv_states"),
    }
    neutral_keys: ClassVar[Neutral] = {**Qwen35.neutral_keys, "indexer_kv_heads": (1,)}
    names = Qwen35.names | _NAMES

    def settings(self, config: dict[str, Any], folder: Path) -> Settings:
        own = msgspec.convert(config, _Config, strict=False)
        if own.output_gate_type != "sigmoid":
            raise Unsupported(f"output_gate_type {own.output_gate_type!r:.40}")
        if isinstance(kinds := config.get("layer_types"), list):
            config = config | {"layer_types": ["full_attention" if k in _SPARSE else k for k in kinds]}
        settings = super().settings(config, folder)
        settings.keys |= {
            "hyper_connection.count": own.hc_count,
            "hyper_connection.low_rank": own.hc_lowrank,
            "attention.compress_ratios": own.indexer_compress_ratio,
            "attention.indexer.head_count": own.indexer_n_heads,
            "attention.indexer.key_length": own.indexer_head_dim,
            "attention.indexer.top_k": own.indexer_budget,
            "ple.layers": [layer - 1 for layer in own.ple_layer_ids or ()],
            "ple.ngram_size": own.ngram_size,
            "ple.heads_per_ngram": own.heads_per_ngram,
            "ple.conv_kernel": own.ple_conv_kernel_size,
            "ple.eos_token_id": next(iter(eos), None) if isinstance(eos := own.eos_token_id, list) else eos,
        }
        return settings

    def join_parts(self, tensors: dict[str, StoredTensor], folder: Path) -> dict[str, StoredTensor]:
        """The n-gram table is stored in numbered shards. In FP8, they all share one scale."""
        matches = [match for match in map(_TABLE_PART.fullmatch, tensors) if match]
        shards = sorted((int(each[1] or 0), each[0]) for each in matches if not each[2])
        if not shards:
            return tensors
        if (numbers := [number for number, _ in shards]) != list(range(len(shards))):
            raise CheckpointError(f"{folder}: the n-gram table needs each shard from 0 on, but has {numbers!r:.80}")
        try:
            table = views.concat_rows([tensors[name] for _, name in shards])
            scale = next((views.reshape(tensors[each[0]], (1,)) for each in matches if each[2]), None)
            table = replace(table, scale=scale and views.computed((1,), lambda value: value, scale))
        except views.ViewError as error:
            raise CheckpointError(f"{folder}: the n-gram table cannot be used: {error}") from error
        parts = {each[0] for each in matches}
        return {name: tensor for name, tensor in tensors.items() if name not in parts} | {_TABLE: table}

    def convert(self, tensors: dict[str, StoredTensor], config: Translation) -> dict[str, StoredTensor]:
        keys, converted = config.settings.keys, dict[str, StoredTensor]()
        for name, tensor in super().convert(tensors, config).items():
            try:
                converted |= _convert(name, tensor, keys)
            except views.ViewError as error:
                raise CheckpointError(f"{name} does not fit config.json: {error}") from error
        return converted


def _convert(name: str, tensor: StoredTensor, keys: dict[str, Any]) -> dict[str, StoredTensor]:
    """Return what a tensor is in a GGUF. There, the constants of the n-gram hash are keys."""
    if key := next((key for key in _HASH_KEYS.values() if name.endswith(key)), None):
        if tensor.info.type != "I64" or len(tensor.info.shape) != 1 or tensor.columns > _MAX_HASH_CONSTANTS:
            raise views.ViewError(f"it must be a short I64 vector, not {tensor.info.type} {list(tensor.info.shape)}")
        # A folder that is only planned may have zeros in place of its tensors, and a head needs a row.
        keys[key] = [each or int(key == "ple.head_vocab_sizes") for each in views.values(tensor).tolist()]
        return {}
    if name.endswith("indexer.qk_proj.weight"):
        queries = keys["attention.indexer.head_count"] * keys["attention.indexer.key_length"]
        spans = {"q_proj": (0, queries), "k_proj": (queries, tensor.rows)}
        return {name.replace("qk_proj", part): views.take_rows(tensor, [span]) for part, span in spans.items()}
    if name == "per_layer_token_embd.weight":
        keys["embedding_length_per_layer_input"] = tensor.columns
    elif ".ple_norm_" in name:
        tensor = views.computed(tensor.info.shape, lambda weight: weight + 1, tensor)
    elif name.endswith(".ple_conv1d.weight"):
        tensor = views.reshape(tensor, (tensor.rows, tensor.columns))
    return {name: tensor}


_DEFAULTS = {"head_dim": 256, "num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10}
TYPES: dict[str, HFModelType] = dict.fromkeys(("qwen4_exp", "qwen4_exp_text"), _Qwen4Exp("qwen4exp", _DEFAULTS))
