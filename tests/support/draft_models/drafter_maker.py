"""Builds tiny random drafters from their authors' modules, and converts them with llama.cpp's own converter.

It runs inside `drafter_oracle.py`, which makes those modules importable.
"""

import contextlib
import json
import re
import runpy
import shutil
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import torch
import transformers as hf
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from safetensors.torch import load_file, save_file
from speculators.models.dspark.model_definitions import ConfidenceHead, MarkovHead
from speculators.models.eagle3.model_definitions import LlamaDecoderEagle3FirstLayer
from speculators.models.mtp.model_definitions import mtp_model_classes
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

MASK, WINDOW, DRAFT_VOCABULARY = 2, 80, 160
SLIDING, FULL = "sliding_attention", "full_attention"
MTP_NAMES = {
    "input_proj": "mtp.fc",
    "token_layernorm": "mtp.pre_fc_norm_embedding",
    "hidden_layernorm": "mtp.pre_fc_norm_hidden",
    "final_layernorm": "mtp.norm",
}

Config = dict[str, Any]


def layer_sizes(target: hf.PreTrainedConfig, inner: int, head: int, heads: int, kv_heads: int) -> Config:
    return dict(
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        intermediate_size=inner,
        head_dim=head,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=target.max_position_embeddings,
        rms_norm_eps=1e-5,
        rope_theta=700.0,  # Only positions tell one masked row from the next, so RoPE must rotate fast.
        hidden_act="silu",
    )


def block_config(kind: str, variant: int, target: hf.PreTrainedConfig) -> Config:
    layers = layer_sizes(target, *((1024, 32, 24, 6) if variant else (1024, 128, 6, 3)))
    types = [SLIDING, SLIDING] if variant == 0 else [SLIDING, FULL] if kind == "dflash" else [FULL, FULL]
    layers |= dict(model_type="qwen3", num_hidden_layers=2, layer_types=types)
    layers |= dict(use_sliding_window=SLIDING in types, sliding_window=WINDOW if SLIDING in types else None)
    depth = target.num_hidden_layers
    own = dict(target_layer_ids=[0, depth - 2], mask_token_id=MASK, block_size=6 if variant else 8)
    if kind == "dspark" and variant:
        return dict(
            architectures=["DSparkDraftModel"],
            speculators_model_type="dspark",
            transformer_layer_config=layers,
            aux_hidden_state_layer_ids=[0, 1, depth - 1],
            mask_token_id=MASK,
            block_size=own["block_size"],
            draft_vocab_size=DRAFT_VOCABULARY,
            markov_rank=96,
            enable_confidence_head=False,
            sample_from_anchor=False,
        )
    flat = layers | dict(num_target_layers=depth)
    if variant < 2:
        flat["is_causal"] = kind == "dflash" and variant == 1
    if kind == "dspark":
        return flat | own | dict(architectures=["Qwen3DSparkModel"], markov_rank=256, enable_confidence_head=True)
    if kind == "dflash":
        flat["block_size"] = own.pop("block_size")  # where older files keep it
        return flat | dict(architectures=["DFlashDraftModel"], dflash_config=own)
    keys = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    own |= zip(keys, (3, 32, 96, 5) if variant else (2, 16, 256, 16), strict=True)
    if variant == 2:
        own |= dict(input_embedding_scale=3.0, output_multiplier=1.7, final_logit_softcapping=14.0)
    return flat | dict(architectures=["DFlash2DraftModel"], dflash_config=own)


def eagle_config(variant: int, target: hf.PreTrainedConfig) -> Config:
    layers = layer_sizes(target, 1280, 64, 16, 2) | dict(model_type="llama", num_hidden_layers=1)
    taps = dict(eagle_aux_hidden_state_layer_ids=[0, 1, target.num_hidden_layers - 1])
    if variant == 1:
        return taps | dict(
            architectures=["Eagle3DraftModel"],
            speculators_model_type="eagle3",
            transformer_layer_config=layers,
            draft_vocab_size=DRAFT_VOCABULARY,
            norm_before_residual=True,
        )
    flat = layers | dict(architectures=["LlamaForCausalLMEagle3"], tie_word_embeddings=False)
    if variant == 0:
        return flat | taps | dict(draft_vocab_size=target.vocab_size)
    return flat | dict(draft_vocab_size=DRAFT_VOCABULARY, norm_before_fc=True)


def assemble(config: Config) -> nn.Module:
    """The authors' modules for a config.json of ours, with its flattened values as `options`."""
    options = config | config.get("transformer_layer_config", {})
    width, vocabulary = options["hidden_size"], options["vocab_size"]
    drafted = options.get("draft_vocab_size", vocabulary)
    if options["model_type"] == "llama":
        model = nn.Module()
        model.config = hf.LlamaConfig(**options, attn_implementation="eager")
        before = options.get("norm_before_residual", False)
        model.layers = nn.ModuleList([LlamaDecoderEagle3FirstLayer(model.config, 0, before)])
        model.fc, model.norm = nn.Linear(3 * width, width, bias=False), LlamaRMSNorm(width, options["rms_norm_eps"])
        if options.get("norm_before_fc"):
            model.input_norm = LlamaRMSNorm(3 * width, options["rms_norm_eps"])
    else:
        if taps := options.get("aux_hidden_state_layer_ids"):  # dflash adds one to each
            options |= dict(target_layer_ids=[tap - 1 for tap in taps], num_target_layers=max(taps) + 1)
        backbone = DFlash2DraftModel if "selector_rank" in options.get("dflash_config", {}) else DFlashDraftModel
        model = backbone(hf.Qwen3Config(**options))
    if rank := options.get("markov_rank"):
        sizes = dict(verifier_vocab_size=vocabulary, draft_vocab_size=drafted, markov_rank=rank, hidden_size=width)
        model.markov_head = MarkovHead(**sizes)
        if options["enable_confidence_head"]:
            model.confidence_head = ConfidenceHead(width + rank)
    if "speculators_model_type" in options:
        model.embed_tokens = nn.Embedding(vocabulary, width)
    if drafted < vocabulary:
        model.lm_head = nn.Linear(width, drafted, bias=False)
        model.register_buffer("d2t", torch.zeros(drafted, dtype=torch.int64))
        model.register_buffer("t2d", torch.zeros(vocabulary, dtype=torch.bool))
    model.options = options
    return model.eval()


def mtp_layer(config: hf.PreTrainedConfig) -> nn.Module:
    return mtp_model_classes[config.model_type].first_layer_class(config).eval()


def published_names(model: nn.Module) -> dict[str, str]:
    """Return a published file's name for each of the model's tensors."""
    if not hasattr(model, "options"):
        modules = {name: name.partition(".")[0] for name in model.state_dict()}
        return {name: name.replace(m, MTP_NAMES.get(m, f"mtp.layers.0.{m}"), 1) for name, m in modules.items()}
    layer = "midlayer." if model.options["architectures"] == ["LlamaForCausalLMEagle3"] else "layers.0."
    return {
        name: name.replace("codebook.weight", "codebook").replace("layers.0.", layer) for name in model.state_dict()
    }


def randomise(model: nn.Module, added_to_norms: float = 0) -> None:
    for name, weight in model.named_parameters():
        if "base_kernel" in name:
            weight.normal_(std=0.35)[:, 0] += 0.8
        elif re.search("codebook|markov_w1|embed_tokens", name):
            weight.normal_(std=1.3 * weight.shape[1] ** -0.25 if "codebook" in name else 0.7)
        elif weight.ndim > 1:
            gains = {"lm_head": 3, "markov_w2": 5, "kernel_projection": 0.3, "(o|down)_proj": 0.7}
            gain = next((gain for pattern, gain in gains.items() if re.search(pattern, name)), 1.2)
            weight.normal_(std=gain * weight.shape[-1] ** -0.5)
        elif "norm" in name:  # Sharp attention, or a block's rows would all draft the same token.
            weight.uniform_(0.5, 1.5).mul_(2.5 if "q_norm" in name else 1).sub_(added_to_norms)
        else:
            weight.normal_(std=0.3)
    if hasattr(model, "d2t"):
        kept = torch.randperm(len(model.t2d))[: len(model.d2t)].sort().values
        model.t2d[kept] = True
        model.d2t.copy_(kept - torch.arange(len(kept)))


def save(model: nn.Module, config: Config, folder: Path, others: dict[str, torch.Tensor]) -> None:
    names = published_names(model)
    tensors = others | {names[name]: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def convert(folder: Path, target: Path, llama_cpp: Path, *options: str) -> None:
    converter, made = runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py")), gguf.GGUFReader(target / "model.gguf")
    sys.modules["conversion.base"].TextModel.get_vocab_base_pre = lambda *_: made.fields[
        "tokenizer.ggml.pre"
    ].contents()
    sys.argv[1:] = [str(folder / "hf"), "--outtype", "f32", "--outfile", str(folder / "model.gguf"), *options]
    with contextlib.ExitStack() as patches:
        if any("ssm_alpha" in tensor.name for tensor in made.tensors):  # Merge tensors only if the target's are.
            patches.enter_context(mock.patch("conversion.qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES", ()))
        converter["main"]()


def make_drafter(kind: str, variant: int, target: Path, folder: Path, llama_cpp: Path) -> None:
    torch.manual_seed(variant)
    sizes = hf.AutoConfig.from_pretrained(target / "hf")
    config = eagle_config(variant, sizes) if kind == "eagle3" else block_config(kind, variant, sizes)
    model = assemble(config)
    randomise(model)
    if kind == "eagle3":  # Its state feeds back, so unless the token steers attention hard, every step drafts the same.
        attention = model.layers[0].self_attn
        attention.q_proj.weight[:, : sizes.hidden_size] *= 5
        attention.o_proj.weight *= 6
    (folder / "hf").mkdir()
    save(model, config, folder / "hf", {})
    convert(folder, target, llama_cpp, "--model-name", f"tiny-{kind}", "--target-model-dir", str(target / "hf"))


def make_mtp(target: Path, folder: Path, llama_cpp: Path) -> None:
    torch.manual_seed(0)
    layer = mtp_layer(hf.AutoConfig.from_pretrained(target / "hf"))
    randomise(layer, added_to_norms=1)
    shutil.copytree(target / "hf", folder / "hf")
    config = json.loads((target / "hf/config.json").read_text()) | dict(mtp_num_hidden_layers=1)
    save(layer, config, folder / "hf", load_file(target / "hf/model.safetensors"))
    convert(folder, target, llama_cpp, "--model-name", "tiny-mtp")
