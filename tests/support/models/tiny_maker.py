"""Builds a tiny random model with transformers, and converts it with llama.cpp's own converter.

`support.models.tiny` runs this as a script, since the converter brings its own gguf package and changes logging.
Imports take longer than a model does, so one process builds a model for each line of its input.
A new family is a function in FAMILIES.
"""

import contextlib
import json
import math
import random
import re
import runpy
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

VOCABULARY, STEPS = 512, 16
PROMPT_LENGTHS = (3, 17, 120, 300)
MIN_GAP = 0.1  # between the two best log-probabilities, so that rounding cannot change a greedy token
SPECIAL = ["<|endoftext|>", "<|im_end|>", "<|im_start|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    """All sizes differ, or mistakes would cancel."""

    hidden: int
    inner: int
    head: int
    heads: int
    kv_heads: int
    theta: float
    odd: bool  # three layers, not four; a tied head; Llama 3's RoPE scaling; qwen35's unmerged tensors; MXFP4


def shape_of(variant: int) -> Shape:
    """Variants 0 and 1 have widths that K-quants fit; the others are narrow, for small files."""
    pick = random.Random(variant).choice
    sizes = {0: (256, 1280, 64, 12, 4), 1: (512, 768, 128, 8, 2)}.get(variant)
    while sizes is None or len(set(sizes)) < len(sizes):
        heads = pick([(6, 2), (6, 3), (9, 3), (10, 2), (12, 4)])
        sizes = (pick([96, 160]), pick([128, 160, 224]), pick([32, 64]), *heads)
    return Shape(*sizes, theta=pick([2e3, 5e4, 3e5]), odd=variant % 2 == 1)


def dense(shape: Shape) -> dict[str, Any]:
    return dict(
        vocab_size=VOCABULARY,
        hidden_size=shape.hidden,
        intermediate_size=shape.inner,
        num_hidden_layers=3 if shape.odd else 4,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head,
        max_position_embeddings=40960,
        rope_parameters=dict(rope_type="default", rope_theta=shape.theta),
        tie_word_embeddings=shape.odd,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=None,
    )


def llama(shape: Shape) -> hf.PreTrainedConfig:
    # transformers wants a width that the head count divides.
    options = dense(shape) | dict(hidden_size=math.lcm(shape.hidden, shape.heads))
    if shape.odd:
        scaling = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=128)
        options["rope_parameters"].update(scaling, rope_type="llama3")
    return hf.LlamaConfig(**options)


def qwen2(shape: Shape) -> hf.PreTrainedConfig:
    # llama.cpp takes this family's width to be heads x head size.
    return hf.Qwen2Config(**dense(shape) | dict(hidden_size=shape.heads * shape.head))


def qwen3(shape: Shape) -> hf.PreTrainedConfig:
    return hf.Qwen3Config(**dense(shape))


def experts(shape: Shape) -> dict[str, Any]:
    count, chosen, inner = (5, 2, 256) if shape.odd else (7, 3, 192)
    return dict(num_experts=count, num_experts_per_tok=chosen, moe_intermediate_size=inner)


def qwen3moe(shape: Shape) -> hf.PreTrainedConfig:
    return hf.Qwen3MoeConfig(**dense(shape), **experts(shape), norm_topk_prob=True)


def recurrent(shape: Shape) -> dict[str, Any]:
    options = dense(shape)
    sections = [(shape.head // 8 + i) // 3 for i in (2, 1, 0)]
    options["rope_parameters"].update(partial_rotary_factor=0.25, mrope_interleaved=True, mrope_section=sections)
    if shape.odd:
        options["layer_types"] = ["linear_attention", "full_attention", "linear_attention"]
    keys, values, size = (4, 12, 64) if shape.odd else (8, 16, 32)
    return dict(
        **options,
        linear_num_key_heads=keys,
        linear_num_value_heads=values,
        linear_key_head_dim=size,
        linear_value_head_dim=size,
    )


def qwen35(shape: Shape) -> hf.PreTrainedConfig:
    return hf.Qwen3_5TextConfig(**recurrent(shape))


def qwen35moe(shape: Shape) -> hf.PreTrainedConfig:
    options = recurrent(shape) | experts(shape)
    del options["intermediate_size"]
    return hf.Qwen3_5MoeTextConfig(**options, shared_expert_intermediate_size=320)


def qwen3next(shape: Shape) -> hf.PreTrainedConfig:
    options = recurrent(shape) | experts(shape)
    del options["rope_parameters"]["mrope_section"], options["rope_parameters"]["mrope_interleaved"]
    return hf.Qwen3NextConfig(**options, shared_expert_intermediate_size=320)


def gemma4(shape: Shape, **more: Any) -> hf.PreTrainedConfig:
    """An odd shape's global layers have values of their own. Its head is tied, as every real Gemma's is."""
    options = dense(shape) | dict(num_hidden_layers=4, tie_word_embeddings=True)
    turns = dict(rope_type="proportional", partial_rotary_factor=0.25, rope_theta=7 * shape.theta)
    options["rope_parameters"] = dict(sliding_attention=options["rope_parameters"], full_attention=turns)
    options |= dict(
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=70 if shape.odd else 24,
        global_head_dim=2 * shape.head,
        num_global_key_value_heads=max(1, shape.kv_heads // 2),
        attention_k_eq_v=not shape.odd,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=14.0,
    )
    return hf.Gemma4TextConfig(**options | more)


def gemma4moe(shape: Shape) -> hf.PreTrainedConfig:
    options = experts(shape)
    return gemma4(shape, enable_moe_block=True, top_k_experts=options.pop("num_experts_per_tok"), **options)


def gemma4e(shape: Shape) -> hf.PreTrainedConfig:
    """Layers 3 to 6 read the KV caches of layers 1 and 2. An odd shape has one KV head and wide MLPs, as E2B has."""
    kv_heads, sliding, full = 1 if shape.odd else shape.kv_heads, "sliding_attention", "full_attention"
    return gemma4(
        shape,
        num_hidden_layers=7,
        layer_types=[sliding, sliding, full, sliding, full, sliding, full],
        num_kv_shared_layers=4,
        num_key_value_heads=kv_heads,
        num_global_key_value_heads=kv_heads,
        attention_k_eq_v=False,
        use_double_wide_mlp=shape.odd,
        hidden_size_per_layer_input=192,
        vocab_size_per_layer_input=VOCABULARY,
    )


def gptoss(shape: Shape) -> hf.PreTrainedConfig:
    """As in the release, YaRN's ramp is not rounded to whole dimensions."""
    options, routed = dense(shape) | dict(num_hidden_layers=4, tie_word_embeddings=False), experts(shape)
    yarn = dict(factor=32.0, original_max_position_embeddings=1280, truncate=False, beta_fast=32.0, beta_slow=1.0)
    options["rope_parameters"].update(yarn, rope_type="yarn")
    return hf.GptOssConfig(
        **options | dict(intermediate_size=routed["moe_intermediate_size"] + 32),
        num_local_experts=routed["num_experts"],
        num_experts_per_tok=routed["num_experts_per_tok"],
        sliding_window=70 if shape.odd else 24,
    )


# The converter knows a pre-tokenizer by a hash of real token ids, so a made-up vocabulary has to name its own.
FAMILIES: dict[str, tuple[Callable[[Shape], hf.PreTrainedConfig], str]] = {
    "llama": (llama, "llama-bpe"),
    "qwen2": (qwen2, "qwen2"),
    "qwen3": (qwen3, "qwen2"),
    "qwen3moe": (qwen3moe, "qwen2"),
    "qwen35": (qwen35, "qwen35"),
    "qwen35moe": (qwen35moe, "qwen35"),
    "qwen3next": (qwen3next, "qwen2"),
    "gemma4": (gemma4, "gemma4"),
    "gemma4moe": (gemma4moe, "gemma4"),
    "gemma4e": (gemma4e, "gemma4"),
    "gptoss": (gptoss, "gpt-4o"),
}


def syllable_tokenizer(byte_level: bool) -> hf.PreTrainedTokenizerFast:
    """Bytes and syllables. Only letters merge, so the families' pre-tokenizers hardly differ on it."""
    if byte_level:
        space, tokens = "\u0120", SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    else:
        space = "\u2581"
        tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), space, "\n", *map(chr, range(33, 127))]
    merges = [(space, letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
    merges += [(lead + c, vowel) for vowel in "aeiouy" for lead in (space, "") for c in "bcdfghjklmnpqrstvwxz"]
    merges = merges[: VOCABULARY - len(tokens)]
    ids = {text: i for i, text in enumerate(tokens + [a + b for a, b in merges])}
    made = Tokenizer(models.BPE(ids, merges, byte_fallback=not byte_level))
    if byte_level:
        made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        made.normalizer = normalizers.Replace(" ", space)
        made.decoder = decoders.Sequence([decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=made,
        bos_token=SPECIAL[0],
        eos_token=SPECIAL[1],
        extra_special_tokens=SPECIAL[2:],
        chat_template=CHATML,
        add_bos_token=not byte_level,
    )


def randomise(model: hf.PreTrainedModel, printable: list[int]) -> None:
    added = float(model.config.model_type.startswith(("qwen3_5", "qwen3_next")))  # by the model, to most of its norms
    for name, weight in model.state_dict().items():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):  # Greedy text stays printable and never ends.
            weight.normal_(std=0.3 * weight.shape[1] ** -0.5)[printable] *= 10
        elif model.config.model_type == "gpt_oss" and name.endswith("_proj"):  # Some products pass the limit of 7.
            weight.normal_(std=weight.shape[1] ** -0.5 * (4 if "gate_up" in name else 0.05))
        elif name.endswith(("_proj_bias", "sinks")):
            weight.normal_(std=0.2 if "down" in name else 1.5)
        elif weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5 * (0.5 if re.search(r"(o|out|down)_proj", name) else 1.2))
        elif "norm" in name:
            weight.uniform_(0.6, 1.4).sub_(0 if "linear_attn" in name else added)
        elif name.endswith(("A_log", "dt_bias")):  # Some heads forget at once, some after hundreds of tokens.
            weight.uniform_(-3, 1)
        elif name.endswith(("scale", "layer_scalar")):
            weight.uniform_(0.6, 1.4).mul_(weight.numel() ** 0.5 if "router.scale" in name else 1)
        else:
            weight.normal_(std=0.3)
    if model.config.model_type == "gemma4_text":  # It scales its embeddings up, and does not scale its scores down.
        model.model.embed_tokens.weight.div_(3)
        model.model.norm.weight.mul_(3)
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight.mul_(1.5 * layer.self_attn.head_dim**-0.5)
    if model.config.tie_word_embeddings:  # Without mixed signs a tied head only repeats its input.
        model.model.norm.weight.add_(added).mul_(torch.randn_like(model.model.norm.weight).sign()).sub_(added)


def draw_mxfp4(model: hf.PreTrainedModel) -> dict[str, torch.Tensor]:
    """Give gpt-oss's experts the values of random MXFP4 blocks, and return those as the release stores them."""
    packed = {}
    for name, weight in model.state_dict().items():
        if name.endswith("_proj"):
            count, inputs, outputs = weight.shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            exponent = 127 + round(math.log2(weight.std() / 3))
            scales = torch.randint(exponent - 1, exponent + 2, blocks.shape[:-1], dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return packed


def save_release(packed: dict[str, torch.Tensor], folder: Path) -> None:
    """Copy `hf` to `release`, with the packed experts in place of their values."""
    release = shutil.copytree(folder / "hf", folder / "release")
    tensors = {name: each for name, each in load_file(release / "model.safetensors").items() if name[-5:] != "_proj"}
    save_file(tensors | packed, release / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((release / "config.json").read_text())
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config["quantization_config"] = dict(quant_method="mxfp4", modules_to_not_convert=plain)
    (release / "config.json").write_text(json.dumps(config, indent=2))


def greedy_case(model: hf.PreTrainedModel, printable: list[int], length: int) -> dict[str, Any]:
    """Draw prompts until a continuation is varied and never near a tie."""
    for _ in range(80):
        prompts = torch.tensor(printable)[torch.randint(len(printable), (4, length))]
        prompts[:, 0] = model.config.bos_token_id
        run = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=STEPS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        for text, logprobs in zip(run.sequences, torch.stack(run.logits, 1).log_softmax(-1), strict=True):
            top, tokens = logprobs.topk(5)
            if (top[:, 0] - top[:, 1]).min() >= MIN_GAP and len(tokens[:, 0].unique()) > STEPS // 2:
                return dict(
                    prompt=text[:length].tolist(),
                    tokens=text[length:].tolist(),
                    logprobs=top[:, 0].tolist(),
                    top_tokens=tokens.tolist(),
                    top_logprobs=top.tolist(),
                )
    sys.exit(f"no {length}-token prompt has a varied continuation free of near ties: try another seed")


def convert(family: str, shape: Shape, folder: Path, llama_cpp: Path) -> None:
    converter = runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"))
    sys.modules["conversion.base"].TextModel.get_vocab_base_pre = lambda *_: FAMILIES[family][1]
    source = folder / ("release" if (folder / "release").exists() else "hf")
    sys.argv[1:] = [str(source), "--outtype", "f32", "--outfile", str(folder / "model.gguf")]
    sys.argv += ["--model-name", f"tiny-{family}"]
    if family == "qwen35moe" and not shape.odd:
        sys.argv.append("--fuse-gate-up-exps")
    with contextlib.ExitStack() as patches:
        if family.startswith(("qwen35", "qwen3next")):
            sys.argv.append("--no-mtp")
            if shape.odd:  # What the converter does for a quantised source, and did for all before.
                patches.enter_context(mock.patch("conversion.qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES", ()))
        converter["main"]()


@torch.no_grad()
def make(family: str, variant: int, seed: int, folder: Path, llama_cpp: Path) -> None:
    if family not in FAMILIES:
        sys.exit(f"unknown family {family!r}; there are {', '.join(FAMILIES)}")
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)  # On a busy machine, threads this finely shared only wait for each other.
    torch.manual_seed(seed)
    tokenizer = syllable_tokenizer(byte_level=not family.startswith("gemma"))
    printable = [i for i in range(len(SPECIAL), VOCABULARY) if re.fullmatch("[ -~]+", tokenizer.decode([i]))]
    config = FAMILIES[family][0](shape_of(variant))
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    randomise(model, printable)
    packed = draw_mxfp4(model) if family == "gptoss" and shape_of(variant).odd else {}
    cases = [greedy_case(model, printable, length) for length in PROMPT_LENGTHS]
    (folder / "cases.json").write_text(json.dumps(cases))
    model.save_pretrained(folder / "hf")
    tokenizer.save_pretrained(folder / "hf")
    if packed:
        save_release(packed, folder)
    convert(family, shape_of(variant), folder, llama_cpp)


if __name__ == "__main__":
    source, replies, sys.stdout = Path(sys.argv[1]), sys.stdout, sys.stderr
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    for order in sys.stdin:
        family, variant, seed, folder = json.loads(order)
        make(family, variant, seed, Path(folder), source)
        print("done", file=replies, flush=True)
