"""The folders of Llama and Mistral."""

from pathlib import Path
from typing import Any

import msgspec

from tandem.workers.checkpoint.hf_config import Count, HFModelType, Settings, decoder_settings


class _Config(msgspec.Struct):
    sliding_window: Count | None = None
    layer_types: list[str] | None = None


class _Mistral(HFModelType):
    def settings(self, config: dict[str, Any], folder: Path) -> Settings:
        """A sliding window limits the context, because up to that length it hides no token."""
        own = msgspec.convert(config, _Config, strict=False)
        settings = decoder_settings(config | {"sliding_window": None})
        if own.sliding_window and (not own.layer_types or "sliding_attention" in own.layer_types):
            settings.keys["context_length"] = min(own.sliding_window, settings.keys["context_length"])
        return settings


TYPES = {
    "llama": HFModelType("llama"),
    "mistral": _Mistral("llama", {"sliding_window": 4096, "use_sliding_window": True, "max_window_layers": 0}),
}
