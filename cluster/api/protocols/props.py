"""llama.cpp's GET /props."""

from typing import Any

from tandem.cluster.api.generation.fields import GenerationFields
from tandem.cluster.api.generation.served_model import ServedModel
from tandem.cluster.api.generation.service import Service

_SAME_NAMES = """seed temperature top_k top_p min_p xtc_probability xtc_threshold typical_p repeat_last_n repeat_penalty
    repetition_penalty presence_penalty frequency_penalty dry_multiplier dry_base dry_allowed_length dry_penalty_last_n
    dry_sequence_breakers ignore_eos stream samplers"""


def props(service: Service, is_sleeping: bool) -> dict[str, Any]:
    model, plan, named = service.model, service.engine.plan, service.model.tokenizer.named_tokens
    return {
        "default_generation_settings": {
            "params": generation_settings(model, GenerationFields.model_validate({})),
            "n_ctx": plan.max_model_len,
        },
        "total_slots": plan.engine_config.parallel,
        "model_alias": model.name,
        "model_path": plan.model,
        "modalities": {"vision": bool(model.images and plan.engine_config.vision), "audio": False},
        "chat_template": model.template.source if model.template else "",
        "bos_token": named.get("bos_token", ""),
        "eos_token": named.get("eos_token", ""),
        "is_sleeping": is_sleeping,
    }


def generation_settings(model: ServedModel, fields: GenerationFields) -> dict[str, Any]:
    """Return the sampling settings that are in force for a request, under llama.cpp's names."""
    fields = fields.with_defaults(model.defaults)
    limit = dict.fromkeys(("n_predict", "max_tokens"), -1 if fields.max_tokens is None else fields.max_tokens)
    return {name: getattr(fields, name) for name in _SAME_NAMES.split()} | limit | {"stop": fields.stop_strings()}
