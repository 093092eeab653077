"""Tiny models in the folders that their makers release them in."""

import hashlib
import json
import re
import shutil
from pathlib import Path

from support.cache import cached
from support.models.tiny import TinyModel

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

    return cached(f"releases/{model.hf.parent.name}-{dtype}-{_digest(model.hf)}", make)


def deepseek_release(source: Path, attention: str = "F32") -> Path:
    """A `release` folder of the tiny DeepSeek-V4, with the real release's types and quantization_config.

    With `FP8`, the matrices that DeepSeek quantises by tiles are so. With `dequantised`, they hold those values as F32.
    """

    def make(folder: Path) -> None:
        import torch
        from safetensors.torch import load_file, save_file

        shutil.copytree(source, folder, dirs_exist_ok=True)
        tensors, draws = load_file(source / "model.safetensors"), torch.Generator().manual_seed(0)
        for name, weight in list(tensors.items()):
            if ".experts." in name:
                tensors[name] = weight.view(torch.float8_e8m0fnu if name.endswith("scale") else torch.int8)
            elif attention != "F32" and re.search(r"attn\.w|wq_b|shared_experts|\.(e|h|main)_proj", name):
                rows, columns = weight.shape
                scale = 2.0 ** torch.randint(-9, -5, (-(-rows // 128), -(-columns // 128)), generator=draws)
                spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
                tensors[name] = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
                if attention == "FP8":
                    tensors[name.replace(".weight", ".scale")] = scale.to(torch.float8_e8m0fnu)
                else:
                    tensors[name] = tensors[name].float() * spread
        save_file(tensors, folder / "model.safetensors")
        fp8 = dict(quant_method="fp8", fmt="e4m3", scale_fmt="ue8m0", weight_block_size=[128, 128])
        config = json.loads((source / "config.json").read_text()) | dict(quantization_config=fp8, expert_dtype="fp4")
        (folder / "config.json").write_text(json.dumps(config))

    return cached(f"releases/deepseek-{attention}-{_digest(source)}", make)


def _digest(source: Path) -> str:
    return hashlib.sha256("/".join(source.parts[-3:]).encode() + Path(__file__).read_bytes()).hexdigest()[:12]
