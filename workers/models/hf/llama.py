"""The folders of Llama and Mistral."""

from tandem.workers.checkpoint.hf_config import HFModelType

TYPES = {
    "llama": HFModelType("llama"),
    "mistral": HFModelType("llama", {"sliding_window": 4096, "use_sliding_window": True, "max_window_layers": 0}),
}
