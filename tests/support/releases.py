"""Tiny models in the multimodal wrappers that their makers release them in."""

import hashlib
import json
import shutil
from pathlib import Path

from support.cache import cached
from support.tiny import TinyModel

_VISION = dict(hidden_size=16, intermediate_size=24)
_GEMMA_VISION = dict(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, head_dim=8)
_QWEN_VISION = dict(depth=1, num_heads=2, patch_size=2, num_position_embeddings=4, out_hidden_size=8)


def as_released(model: TinyModel, dtype: str = "float32") -> Path:
    """A Gemma 4 or Qwen3.5 folder with a vision tower and fused experts. Gemma's config is in Google's spelling."""

    def make(folder: Path) -> None:
        import torch
        import transformers as hf
        from safetensors.torch import load_file, save_file

        text = hf.AutoModelForCausalLM.from_pretrained(model.hf)
        kind = text.config.model_type.removesuffix("_text")
        vision = _VISION | (_GEMMA_VISION | dict(position_embedding_size=4) if kind == "gemma4" else _QWEN_VISION)
        tied = text.config.tie_word_embeddings
        config = hf.AutoConfig.for_model(kind, text_config=text.config, vision_config=vision, tie_word_embeddings=tied)
        wrapper = hf.AutoModelForImageTextToText.from_config(config)
        wrapper.model.language_model.load_state_dict(text.model.state_dict())
        wrapper.lm_head.load_state_dict(text.lm_head.state_dict())
        shutil.copytree(model.hf, folder, dirs_exist_ok=True)
        wrapper.to(getattr(torch, dtype)).save_pretrained(folder, save_original_format=False)
        tensors = load_file(folder / "model.safetensors")
        own = load_file(model.hf / "model.safetensors").items()
        tensors |= {name: each.to(wrapper.dtype) for name, each in own if name.startswith("mtp.")}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        if kind == "gemma4":
            saved = json.loads((folder / "config.json").read_text())
            last = text.config.per_layer_config[-1]
            del saved["text_config"]["per_layer_config"]
            saved["text_config"] |= dict(
                global_head_dim=last.head_dim, num_global_key_value_heads=last.num_key_value_heads
            )
            (folder / "config.json").write_text(json.dumps(saved))

    digest = hashlib.sha256("/".join(model.hf.parts[-3:]).encode() + Path(__file__).read_bytes()).hexdigest()[:12]
    return cached(f"releases/{model.hf.parent.name}-{dtype}-{digest}", make)
