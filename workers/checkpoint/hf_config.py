"""Translates transformers' config.json into GGUF's keys."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np

from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.documents import read_json
from tandem.workers.checkpoint.drafter_config import DRAFTER_KEYS, DrafterConfig, read_drafter_config
from tandem.workers.checkpoint.hf_keys import Neutral, Unsupported, check_keys, check_rope_keys
from tandem.workers.checkpoint.schemes.config import read_quantisation
from tandem.workers.checkpoint.storage import StoredTensor
from tandem.workers.checkpoint.tensor_names import DRAFTER_NAMES, LLAMA_NAMES, TensorNames

_MAX_HEAD_DIM = 1 << 16

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
LayerCount = Annotated[int, msgspec.Meta(gt=0, le=4096)]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=3e38)]  # float32 can hold it.


class _Config(msgspec.Struct):
    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: LayerCount
    num_attention_heads: Count
    max_position_embeddings: Count
    intermediate_size: Count | None = None  # A model with experts may have none.
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    use_sliding_window: bool = False
    sliding_window: int | None = None
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Positive = 1.0
    original_max_position_embeddings: Count | None = None  # It overrides the one among the RoPE parameters.
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # This is the older spelling, which model cards tell people to add.


class _Rope(msgspec.Struct):
    rope_theta: Annotated[float, msgspec.Meta(ge=1)]
    partial_rotary_factor: Positive
    original_max_position_embeddings: Count
    rope_type: str = "default"
    factor: Positive | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    truncate: bool | None = None
    mscale_all_dim: float | None = None


READ_KEYS = frozenset([*_Config.__struct_fields__, "quantization_config", "compression_config"])
READ_ROPE_KEYS = frozenset(_Rope.__struct_fields__)


@dataclass
class Settings:
    keys: dict[str, Any]  # These are GGUF keys without the architecture's prefix. None means that a key is absent.
    rope_freqs: np.ndarray | None = None  # GGUF stores some RoPE scalings as a divisor for each frequency.
    tokenizer_keys: dict[str, Any] = field(default_factory=dict)  # These follow `tokenizer.ggml.`.


@dataclass(frozen=True)
class HFModelType:
    """Reads the folders of one `model_type`. This class reads Llama's layout, and subclasses read the others."""

    architecture: str
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers has these for this type alone.

    read_keys: ClassVar[frozenset[str]] = frozenset()  # These add to READ_KEYS.
    neutral_keys: ClassVar[Neutral] = {}
    names: ClassVar[TensorNames] = LLAMA_NAMES

    def settings(self, config: dict[str, Any], folder: Path) -> Settings:
        """Translate the language model's config. It may raise `Unsupported`, or msgspec's ValidationError."""
        return decoder_settings(config)

    def join_parts(self, tensors: dict[str, StoredTensor], folder: Path) -> dict[str, StoredTensor]:
        """Join what the files hold of one tensor under several names. The tensors still have the files' names."""
        return tensors

    def convert(self, tensors: dict[str, StoredTensor], config: "Translation") -> dict[str, StoredTensor]:
        """Return the renamed tensors with the values that a GGUF has, and set the keys that depend on them."""
        return tensors


class _Drafter(HFModelType):
    names = DRAFTER_NAMES


@dataclass(frozen=True)
class Translation:
    model_type: HFModelType
    text_config: dict[str, Any]  # This is the language model's config, with its defaults.
    settings: Settings
    drafter: DrafterConfig | None

    @property
    def tied(self) -> bool:
        return bool(self.text_config.get("tie_word_embeddings"))

    @property
    def metadata(self) -> dict[str, Any]:
        architecture = self.model_type.architecture
        metadata = {f"{architecture}.{key}": value for key, value in self.settings.keys.items()}
        metadata |= {f"tokenizer.ggml.{key}": value for key, value in self.settings.tokenizer_keys.items()}
        metadata["general.architecture"] = architecture
        return {key: value for key, value in metadata.items() if value is not None}


def translate_config(path: Path, model_types: Mapping[str, HFModelType]) -> Translation:
    raw = read_json(path)
    read_quantisation(path.parent, raw)  # An unsupported scheme is refused before any weights are looked for.
    try:
        if drafter := read_drafter_config(raw):
            return _translate_drafter(drafter, model_types)
        if not (model_type := model_types.get(str(raw.get("model_type")))):
            raise CheckpointError(
                f"{path}: model_type {raw.get('model_type')!r:.100} is not supported; {', '.join(model_types)} are"
            )
        config = _text_config(raw, model_type)
        return Translation(model_type, config, model_type.settings(config, path.parent), None)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{path}: {error}") from error
    except Unsupported as error:
        raise CheckpointError(f"{path}: {error} is not supported") from error


def _text_config(raw: dict[str, Any], model_type: HFModelType) -> dict[str, Any]:
    """Return the language model's config, once its keys are checked. A multimodal model nests it in its own."""
    read, own_code = READ_KEYS | model_type.read_keys, "AutoModel" in str(raw.get("auto_map"))
    check_keys(raw, read, model_type.neutral_keys, own_code)
    if "text_config" not in read or raw.get("text_config") is None:
        return {**model_type.defaults, **raw}
    nested = msgspec.convert(raw["text_config"], dict[str, Any])
    check_keys(nested, read, model_type.neutral_keys, own_code)
    # The outer model owns the output head, and an assistant's projections.
    outer: dict[str, Any] = {key: raw[key] for key in ("tie_word_embeddings", "backbone_hidden_size") if key in raw}
    return {**model_type.defaults, **nested, **outer}


def _translate_drafter(drafter: DrafterConfig, model_types: Mapping[str, HFModelType]) -> Translation:
    # Every drafter has its own code, and its config.json also holds whatever settings it was trained with.
    check_keys(drafter.sizes, READ_KEYS | DRAFTER_KEYS, {}, own_code=False)
    backbone = model_types.get(str(drafter.sizes.get("model_type")))
    config = {**(backbone.defaults if backbone else {}), **drafter.sizes}
    settings = decoder_settings(config, partial_rotation=True)
    settings.keys |= drafter.keys
    settings.tokenizer_keys["mask_token_id"] = drafter.mask_token
    return Translation(_Drafter(drafter.architecture), config, settings, drafter)


def decoder_settings(raw: Mapping[str, Any], *, partial_rotation: bool = False) -> Settings:
    """Translate the settings that Llama has too."""
    config = msgspec.convert(raw, _Config, strict=False)
    rope_parameters = _rope_parameters(config)
    rope = msgspec.convert(rope_parameters, _Rope, strict=False)
    if feature := _unsupported(config, rope, partial_rotation=partial_rotation):
        raise Unsupported(feature)
    check_rope_keys(rope_parameters, READ_ROPE_KEYS)
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    if head_dim > _MAX_HEAD_DIM:
        raise Unsupported(f"a head of {head_dim:,} values, which no model has,")
    rotary_dim = int(head_dim * rope.partial_rotary_factor)
    keys = {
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
    return Settings(keys, _llama3_divisors(rope, rotary_dim) if rope.rope_type == "llama3" else None)


def check_layer_types(layer_types: list[str], num_layers: int, *known: str) -> None:
    if len(layer_types) != num_layers:
        raise Unsupported(f"a layer_types list of {len(layer_types)} for {num_layers} layers")
    if others := set(layer_types) - set(known):
        raise Unsupported(f"the layer type {min(others)!r:.40}")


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
