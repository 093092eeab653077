"""Builds a tiny random Gemma 4 assistant with transformers. It runs inside `drafter_oracle.py`."""

import shutil
from pathlib import Path

import torch
import transformers as hf

from support.draft_models.drafter_maker import FULL, SLIDING, convert, randomise


def make_assistant(target: Path, folder: Path, llama_cpp: Path) -> None:
    torch.manual_seed(0)
    sizes = hf.AutoConfig.from_pretrained(target / "hf")
    sliding, full = (sizes.per_layer_config[i] for i in (-2, -1))
    text = hf.Gemma4TextConfig(
        vocab_size=sizes.vocab_size,
        hidden_size=192,
        intermediate_size=320,
        num_hidden_layers=3,
        layer_types=[SLIDING, SLIDING, FULL],
        num_kv_shared_layers=3,
        num_attention_heads=sliding.num_attention_heads,
        num_key_value_heads=sliding.num_key_value_heads,
        num_global_key_value_heads=full.num_key_value_heads,
        head_dim=sliding.head_dim,
        global_head_dim=full.head_dim,
        attention_k_eq_v=True,
        sliding_window=sizes.sliding_window,
        rope_parameters=sizes.rope_parameters,
        max_position_embeddings=sizes.max_position_embeddings,
        hidden_size_per_layer_input=0,
        vocab_size_per_layer_input=0,
    )
    model = hf.Gemma4AssistantForCausalLM(
        hf.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=sizes.hidden_size)
    )
    randomise(model)
    model.lm_head.weight.mul_(0.3)
    for layer in model.model.layers:  # Gemma does not scale its scores down.
        layer.self_attn.q_norm.weight.mul_(0.6 * layer.self_attn.head_dim**-0.5)
        layer.layer_scalar.uniform_(0.6, 1.4)
    shutil.copytree(target / "hf", folder / "hf", ignore=shutil.ignore_patterns("model.*", "*config.json"))
    shutil.copy(target / "hf/tokenizer_config.json", folder / "hf")
    model.save_pretrained(folder / "hf")
    convert(folder, target, llama_cpp, "--model-name", "tiny-assistant")
