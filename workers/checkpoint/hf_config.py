"""Translates transformers' config.json into GGUF's keys."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.documents import read_json
from tandem.workers.checkpoint.drafter_config import (
    DRAFTER_KEYS,
    DrafterConfig,
    UnsupportedDrafter,
    read_drafter_config,
)
from tandem.workers.checkpoint.hf_experts import EXPERT_KEYS
from tandem.workers.checkpoint.hf_keys import unsupported_key, unsupported_rope_key

Translator = Callable[[Path, dict[str, Any]], dict[str, Any]]

_MAX_HEAD_DIM = 1 << 16

_Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_Positive = Annotated[float, msgspec.Meta(gt=0, lt=3e38)]  # float32 can hold it.


class HFModelType(NamedTuple):
    """What the family registry says about one `model_type`."""

    architecture: str
    defaults: Mapping[str, Any]
    translate: Translator | None


class _Config(msgspec.Struct):
    vocab_size: _Count
    hidden_size: _Count
    intermediate_size: _Count
    num_hidden_layers: _Count
    num_attention_heads: _Count
    max_position_embeddings: _Count
    num_key_value_heads: _Count | None = None
    head_dim: _Count | None = None
    rms_norm_eps: _Positive = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    use_sliding_window: bool = False
    sliding_window: int | None = None
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    rope_theta: _Positive = 10000.0
    partial_rotary_factor: _Positive = 1.0
    original_max_position_embeddings: _Count | None = None  # It overrides the one among the RoPE parameters.
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # This is the older spelling, which model cards tell people to add.


class _Rope(msgspec.Struct):
    rope_theta: Annotated[float, msgspec.Meta(ge=1)]
    partial_rotary_factor: _Positive
    original_max_position_embeddings: _Count
    rope_type: str = "default"
    factor: _Positive | None = None
    low_freq_factor: _Positive = 1.0
    high_freq_factor: _Positive = 4.0
    attention_factor: _Positive | None = None
    beta_fast: _Positive | None = None
    beta_slow: _Positive | None = None
    truncate: bool | None = None
    mscale_all_dim: float | None = None


READ_KEYS = EXPERT_KEYS | set(_Config.__struct_fields__)
READ_ROPE_KEYS = frozenset(_Rope.__struct_fields__)


@dataclass(frozen=True)
class Translation:
    metadata: dict[str, Any]
    tied: bool
    rope_freqs: np.ndarray | None  # GGUF stores Llama 3's RoPE scaling as a divisor for each frequency.
    drafter: DrafterConfig | None


def translate_config(path: Path, model_types: Mapping[str, HFModelType]) -> Translation:
    raw = read_json(path)
    try:
        return _translate(path, raw, read_drafter_config(raw), model_types)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{path}: {error}") from error
    except UnsupportedDrafter as error:
        raise CheckpointError(f"{path}: {error} is not supported") from error


def _translate(
    path: Path, raw: dict[str, Any], drafter: DrafterConfig | None, model_types: Mapping[str, HFModelType]
) -> Translation:
    raw = drafter.sizes if drafter else raw
    model_type = raw.get("model_type")
    architecture, defaults, translate = model_types.get(str(model_type), ("", {}, None))
    if not (architecture := drafter.architecture if drafter else architecture):
        raise CheckpointError(f"{path}: model_type {model_type!r} is not supported; {', '.join(model_types)} are")
    if quantisation := raw.get("quantization_config"):
        method = quantisation.get("quant_method", quantisation) if isinstance(quantisation, dict) else quantisation
        raise CheckpointError(
            f"{path} has a quantization_config ({method}), which is not supported. "
            "Use a GGUF of this model, or its unquantised weights"
        )
    config = msgspec.convert({**defaults, **raw}, _Config, strict=False)
    rope_parameters = _rope_parameters(config)
    rope = msgspec.convert(rope_parameters, _Rope, strict=False)
    # Every drafter has its own code, and its config.json also holds whatever settings it was trained with.
    own_code = not drafter and "AutoModel" in str(raw.get("auto_map"))
    if feature := (
        _unsupported(config, rope, partial_rotation=drafter is not None)
        or unsupported_key(raw, READ_KEYS | DRAFTER_KEYS if drafter else READ_KEYS, own_code)
        or unsupported_rope_key(rope_parameters, READ_ROPE_KEYS)
    ):
        raise CheckpointError(f"{path}: {feature} is not supported")

    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    if head_dim > _MAX_HEAD_DIM:
        raise CheckpointError(f"{path} gives heads of {head_dim:,} values, which no model has")
    rotary_dim = int(head_dim * rope.partial_rotary_factor)
    keys = {
        **(translate(path, raw) if translate else {}),
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads or config.num_attention_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": rotary_dim,
        "rope.freq_base": rope.rope_theta,
    } | {f"rope.scaling.{key}": value for key, value in _scaling_keys(rope).items()}
    metadata = {f"{architecture}.{key}": value for key, value in (keys | (drafter.keys if drafter else {})).items()}
    metadata |= {"general.architecture": architecture, "tokenizer.ggml.mask_token_id": drafter and drafter.mask_token}
    return Translation(
        {key: value for key, value in metadata.items() if value is not None},
        config.tie_word_embeddings,
        _llama3_divisors(rope, rotary_dim) if rope.rope_type == "llama3" else None,
        drafter,
    )


def _rope_parameters(config: _Config) -> dict[str, Any]:
    merged: dict[str, Any] = {
        "rope_theta": config.rope_theta,
        "partial_rotary_factor": config.partial_rotary_factor,
        "original_max_position_embeddings": config.max_position_embeddings,
    }
    for given in (config.rope_parameters or {}, config.rope_scaling or {}):
        merged |= ({"rope_type": given["type"]} if "type" in given else {}) | given
    if config.original_max_position_embeddings:
        merged["original_max_position_embeddings"] = config.original_max_position_embeddings
    return merged


def _unsupported(config: _Config, rope: _Rope, *, partial_rotation: bool) -> str | None:
    window = config.sliding_window if config.use_sliding_window else None
    sliding = config.max_window_layers < config.num_hidden_layers
    if config.layer_types:
        sliding = "sliding_attention" in config.layer_types
    if sliding and window and window < config.max_position_embeddings:
        return f"sliding-window attention (sliding_window is {window})"
    if others := set(config.layer_types or ()) - {"full_attention", "sliding_attention"}:
        return f"the layer type {min(others)!r:.40}"
    if config.hidden_act not in ("silu", "swish"):
        return f"hidden_act {config.hidden_act!r}"
    if rope.partial_rotary_factor > 1 or (rope.partial_rotary_factor < 1 and not partial_rotation):
        return f"partial_rotary_factor {rope.partial_rotary_factor}"
    if rope.rope_type not in ("default", "linear", "yarn", "llama3"):
        return f"rope_type {rope.rope_type!r}"
    if rope.rope_type != "default" and rope.factor is None:
        return f"rope_type {rope.rope_type!r} without a factor"
    if rope.rope_type == "llama3" and rope.factor and rope.factor < 1:
        return f"rope_type 'llama3' with a factor of {rope.factor}, below 1,"
    return "YaRN with mscale_all_dim" if rope.mscale_all_dim else None


def _scaling_keys(rope: _Rope) -> dict[str, Any]:
    if rope.rope_type == "linear":
        return {"type": "linear", "factor": rope.factor}
    if rope.rope_type == "yarn":
        return {
            "type": "yarn",
            "factor": rope.factor,
            "original_context_length": rope.original_max_position_embeddings,
            "yarn_attn_factor": rope.attention_factor,
            "yarn_beta_fast": rope.beta_fast,
            "yarn_beta_slow": rope.beta_slow,
            "yarn_truncate": rope.truncate,
        }
    return {}


def _llama3_divisors(rope: _Rope, head_dim: int) -> np.ndarray:
    """High frequencies stay as they are, low ones are divided by the factor, and those between are interpolated."""
    assert rope.factor
    frequencies = rope.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
    rotations = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
    kept = np.interp(rotations, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    return (1 / (kept + (1 - kept) / rope.factor)).astype(np.float32)
