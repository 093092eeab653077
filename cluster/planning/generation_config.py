"""Resolves the values that a server uses for the fields that a request leaves out.

A flag overrides the model's file, and the file overrides the defaults of the sampling style.
"""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tandem.cluster.config import Config
from tandem.cluster.config.request_defaults import TEMPERATURE_LAST, RequestDefaults, merge_defaults
from tandem.cluster.errors import ConfigError
from tandem.cluster.planning import ollama_layers
from tandem.cluster.planning.route_defaults import route_defaults
from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.checkpoint.documents import read_json

_STYLES: dict[str, dict[str, Any]] = {
    "openai": {},
    "vllm": {},
    "llama.cpp": {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "samplers": TEMPERATURE_LAST},
    "ds4": {"min_p": 0.05},
}
# These map the keys that llama.cpp and vLLM read to the fields of RequestDefaults.
_GGUF_KEYS = {
    **{f"general.sampling.{name}": name for name in ("temp", "top_k", "top_p", "min_p")},
    **{f"general.sampling.{name}": name for name in ("xtc_probability", "xtc_threshold")},
    "general.sampling.penalty_repeat": "repeat_penalty",
    "general.sampling.penalty_last_n": "repeat_last_n",
    "general.sampling.sequence": "samplers",
    **ollama_layers.FIELDS,  # These come last, so they override the blob's own.
}
_JSON_KEYS = {
    **{name: name for name in ("top_k", "top_p", "min_p", "repetition_penalty")},
    "temperature": "temp",
    "max_new_tokens": "n_predict",
}
# These keys turn on something that Tandem lacks, unless they are empty or have the value given here.
_UNSUPPORTED_GGUF_KEYS: dict[str, Any] = {"general.sampling.mirostat": 0}
_UNSUPPORTED_JSON_KEYS = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "dola_layers", "token_healing"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "sequence_bias"), 0),
    **dict.fromkeys(("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "force_words_ids"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "stop_strings", "max_time", "constraints"), 0),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), 0),
}
_REMEDY = "--generation-config none leaves the file's sampling settings out"


def request_defaults(config: Config, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the default value of each request field, by its name in a request."""
    style, defaults = config.sampling_style, _STYLES[config.sampling_style]
    if style == "openai" and config.generation_config == "auto" and ollama_layers.has_layers(checkpoint):
        style, defaults = "llama.cpp", _STYLES["llama.cpp"] | ollama_layers.SAMPLING
    defaults = merge_defaults(merge_defaults(defaults, _from_file(config, checkpoint)), config.request_defaults)
    defaults |= ollama_layers.chat_defaults(checkpoint) | route_defaults(config, checkpoint)
    return defaults | {"prefill_assistant": config.prefill_assistant, "sampling_style": style}


def _from_file(config: Config, checkpoint: Checkpoint) -> dict[str, Any]:
    if config.generation_config == "none":
        return {}
    is_own = config.generation_config == "auto"
    if is_own and checkpoint.container == "gguf":
        path, saved, keys, unsupported = checkpoint.path, checkpoint.metadata, _GGUF_KEYS, _UNSUPPORTED_GGUF_KEYS
    else:
        path = (checkpoint.path if is_own else Path(config.generation_config)) / "generation_config.json"
        saved, keys, unsupported = read_json(path, optional=is_own), _JSON_KEYS, {}
        if config.sampling_style != "vllm":  # transformers applies more keys than vLLM does.
            suppressed = checkpoint.metadata.get("tokenizer.ggml.suppress_tokens")
            unsupported = _UNSUPPORTED_JSON_KEYS | {"suppress_tokens": suppressed}
            keys = keys | {"typical_p": "typical_p"}
            saved = saved | {"temperature": 0} if saved.get("do_sample") is False else saved
    for key, accepted in unsupported.items():
        if saved.get(key) and saved[key] != accepted:
            raise ConfigError(f"{path}: {key} is not supported; {_REMEDY}")
    defaults: dict[str, Any] = (
        {"stop": stops} if keys is _GGUF_KEYS and (stops := saved.get(ollama_layers.STOP)) else {}
    )
    for key, name in keys.items():
        value = saved.get(key)
        if name == "samplers" and value == "":
            continue
        if key == "ollama.params.num_predict" and value == -2:  # It means until the context is full.
            value = -1
        try:
            # A GGUF holds float32, in which 0.95 reads as 0.949999988.
            given = RequestDefaults.model_validate({name: float(f"{value:.7g}") if type(value) is float else value})
        except ValidationError as error:
            raise ConfigError(f"{path}: {key}: {error.errors()[0]['msg']}; {_REMEDY}") from None
        defaults |= given.request_defaults
    return defaults
