"""Says what becomes of the parameters, system prompt, messages and template of a model in Ollama's store."""

import logging
from typing import Any

from tandem.cluster.config import Config
from tandem.cluster.text.chat.template import renderer_template
from tandem.workers.checkpoint.base import Checkpoint

_PARAMS = "ollama.params."
_SAME_NAMES = "top_k top_p min_p typical_p repeat_penalty repeat_last_n presence_penalty frequency_penalty seed"

SAMPLING = {"top_p": 0.9, "min_p": 0.0}  # Ollama samples as llama.cpp does, but for these defaults.
# These map the parameters to the fields of RequestDefaults.
FIELDS = {
    **{_PARAMS + name: name for name in _SAME_NAMES.split()},
    f"{_PARAMS}temperature": "temp",
    f"{_PARAMS}num_predict": "n_predict",
}
STOP = f"{_PARAMS}stop"

_log = logging.getLogger(__name__)


def has_layers(checkpoint: Checkpoint) -> bool:
    return "ollama.blob" in checkpoint.metadata


def chat_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return what opens every chat."""
    layers = {f"opening_{kind}": checkpoint.metadata.get(f"ollama.{kind}") for kind in ("system", "messages")}
    return {name: value for name, value in layers.items() if value}


def warn_of_unused_layers(config: Config, checkpoint: Checkpoint) -> None:
    if not has_layers(checkpoint):
        return
    metadata, model = checkpoint.metadata, config.model_name
    used = {*FIELDS, STOP}
    if unused := [key.removeprefix(_PARAMS) for key in metadata if key.startswith(_PARAMS) and key not in used]:
        _log.warning("%s: these Ollama parameters have no effect here: %s", model, ", ".join(unused))
    if config.chat_template or config.chat_template_file:
        return
    if not (metadata.get("tokenizer.chat_template") or renderer_template(checkpoint)):
        _log.warning(
            "%s has no Jinja chat template, and Ollama's Go templates are not run. Chat needs --chat-template-file",
            model,
        )
    elif "ollama.template" in metadata and "ollama.renderer" not in metadata:  # Ollama too prefers a renderer.
        _log.warning(
            "%s: Ollama's Go template is not run, so chats use the Jinja template in the GGUF. If the two differ, "
            "give --chat-template-file",
            model,
        )
