"""Builds a tiny random model with a vision tower in transformers, and converts both parts with llama.cpp's converter.

`support.models.vision` runs this as a script. Beside the model it saves two pictures, and what transformers makes of
a chat that holds them: pixels, embeddings, positions and log-probabilities.
"""

import copy
import importlib
import json
import re
import runpy
import shutil
import sys
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen4_exp import modeling_qwen4_exp

sys.path.append(str(Path(__file__).parent))
import tiny_maker as text

QWEN_TOKENS, GEMMA_TOKENS = (
    ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
    ["<|image>", "<|image|>", "<image|>"],
)
OPENING, PLACEHOLDER, CLOSING = 3, 4, 5
SIZES = (330, 208), (520, 707)  # Qwen rounds the first one's 6.5 rows to even, and scales the second one down.
MIN_TOKENS, MAX_TOKENS = 16, 70
PLAIN_TOKENS, PLAIN_TEMPLATE = text.SPECIAL, text.CHATML
# As in the real towers, a head's size is no multiple of 16.
TOWER = dict(hidden_size=160, intermediate_size=176, num_hidden_layers=2, num_attention_heads=4)


def qwen35(language=None, kind=hf.Qwen3_5Config):
    language = language or text.qwen35(text.shape_of(3))
    tower = TOWER | dict(out_hidden_size=language.hidden_size, num_position_embeddings=11**2)
    marks = dict(vision_start_token_id=OPENING, image_token_id=PLACEHOLDER, vision_end_token_id=CLOSING)
    return kind(text_config=language, vision_config=tower, tie_word_embeddings=language.tie_word_embeddings, **marks)


def qwen4exp():
    """The indexer's blocks can tie at a score of 0, and this option gives a tie to the first."""
    modeling_qwen4_exp.select_topk_indices = partial(modeling_qwen4_exp.select_topk_indices, deterministic=True)
    return qwen35(flash_next().configure(), hf.Qwen4ExpConfig)


@cache
def flash_next():
    with mock.patch.object(sys, "argv", ["", ".", sys.argv[1]]):
        return importlib.import_module("flash_next_maker")


def gemma4(language=None, **tower):
    language = language or text.gemma4(text.shape_of(2), use_bidirectional_attention="vision")
    language.pad_token_id = 0
    tower = TOWER | dict(num_key_value_heads=4, head_dim=40, position_embedding_size=256, standardize=True) | tower
    marks = dict(boi_token_id=OPENING, image_token_id=PLACEHOLDER, eoi_token_id=CLOSING)
    return hf.Gemma4Config(text_config=language, vision_config=tower, tie_word_embeddings=True, **marks)


def gemma4e():
    """E2B's and E4B's tower clamps its products, and their images are causal in the language model."""
    return gemma4(text.gemma4e(text.shape_of(3)), use_clipped_linears=True, standardize=False)


FAMILIES = {each.__name__: each for each in (qwen35, qwen4exp, gemma4, gemma4e)}


def tokenizer_for(gemma):
    """As in the real templates, Gemma's trims each text part, and Qwen's writes the marks around an image itself."""
    image, trim = (GEMMA_TOKENS[1], " | trim") if gemma else ("".join(QWEN_TOKENS), "")
    parts = (
        f"{{% for part in m.content %}}{{{{ part.text{trim} if part.type == 'text' else '{image}' }}}}{{% endfor %}}"
    )
    content = f"{{% if m.content is string %}}{{{{ m.content{trim} }}}}{{% else %}}{parts}{{% endif %}}"
    text.SPECIAL = PLAIN_TOKENS + (GEMMA_TOKENS if gemma else QWEN_TOKENS)
    text.CHATML = "{{ bos_token }}" * gemma + PLAIN_TEMPLATE.replace("{{ m.content }}", content)
    return text.syllable_tokenizer(byte_level=not gemma)


def randomise(model, printable, gemma):
    language = hf.AutoModelForCausalLM.from_config(model.config.text_config, dtype=torch.float32)
    is_flash_next = model.config.model_type == "qwen4_exp"
    (flash_next() if is_flash_next else text).randomise(language, printable)
    for name, weight in language.state_dict().items():
        if "self_attn.o_proj" in name and not (
            gemma or is_flash_next
        ):  # Few layers attend, and their positions must show.
            weight.mul_(8)
    model.model.language_model.load_state_dict(language.model.state_dict())
    model.lm_head.load_state_dict(language.lm_head.state_dict())
    for name, weight in model.state_dict().items():
        if not re.search("visual|vision", name):
            continue
        if name.endswith(("_min", "_max")):
            weight.uniform_(1, 2).mul_(-1 if name.endswith("_min") else 1)
        elif re.search("pos_embed|position_embedding|bias", name):
            weight.normal_(std=8 if "std_bias" in name else 0.4)
        elif weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5 * (0.3 if "merger.linear_fc2" in name else 1.2))
        else:
            weight.uniform_(0.6, 1.4).mul_(0.3 if "q_norm" in name else 1)


def picture(width, height, seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 23, width // 19, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def process(pictures, gemma, folder):
    """Return the model's arguments for the pictures, and each one's number of tokens."""
    if gemma:
        processor = Gemma4ImageProcessorPil(max_soft_tokens=MAX_TOKENS)
    else:
        size = dict(shortest_edge=MIN_TOKENS * 32**2, longest_edge=MAX_TOKENS * 32**2)
        processor = Qwen2VLImageProcessorPil(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3, size=size)
    processor.save_pretrained(folder)
    inputs = dict(processor(images=pictures, return_tensors="pt"))
    counts = inputs.pop("num_soft_tokens_per_image") if gemma else inputs["image_grid_thw"].prod(1) // 4
    return inputs, [int(count) for count in counts]


def greedy_case(model, tokenizer, inputs, counts, gemma):
    """Draw chats until a continuation is varied and never near a tie."""
    rng = np.random.default_rng(0)
    for _ in range(80):
        texts = [" ".join(rng.choice(list("bdkmt")) + rng.choice(list("aeiou")) for _ in range(n)) for n in (9, 30, 14)]
        parts = [part for each in texts for part in (dict(type="image"), dict(type="text", text=f" {each}\n"))][1:]
        chat = tokenizer.apply_chat_template(
            [dict(role="user", content=parts)], add_generation_prompt=True, tokenize=False
        )
        prompt, left = [], iter(counts)
        for token in tokenizer.encode(chat, add_special_tokens=False):
            rows = [token] * next(left) if token == PLACEHOLDER else None
            prompt += [OPENING, *rows, CLOSING] if rows and gemma else rows or [token]
        ids = torch.tensor([prompt])
        run = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            mm_token_type_ids=(ids == PLACEHOLDER).int(),
            **inputs,
            max_new_tokens=text.STEPS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        top, tokens = torch.cat(run.logits).log_softmax(-1).topk(5)
        if (top[:, 0] - top[:, 1]).min() >= text.MIN_GAP and len(tokens[:, 0].unique()) > text.STEPS // 2:
            case = dict(prompt=prompt, tokens=tokens[:, 0].tolist(), logprobs=top[:, 0].tolist())
            return parts, case | dict(top_tokens=tokens.tolist(), top_logprobs=top.tolist())
    sys.exit("no chat has a varied continuation free of near ties")


def mtp_drafts(model, inputs, case, folder):
    """Save a copy of the folder with a random MTP block. Return its first draft after each token of the reply.

    Position p takes its own embedding and M-RoPE coordinates, and the final state of position p - 1.
    """
    config, seen, language = copy.deepcopy(model.config.text_config), {}, model.model.language_model
    config.layer_types, width = ["full_attention"], config.hidden_size
    names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    mtp = torch.nn.ModuleDict({name: modeling_qwen3_5.Qwen3_5RMSNorm(width, config.rms_norm_eps) for name in names})
    mtp.fc = torch.nn.Linear(2 * width, width, bias=False)
    mtp.layers = torch.nn.ModuleList([modeling_qwen3_5.Qwen3_5DecoderLayer(config, 0)])
    for name, weight in mtp.named_parameters():  # Attention is sharp and strong, so that its positions show.
        gain = 4 if "o_proj" in name else 1
        weight.normal_(2 * ("q_norm" in name), 0.3 if weight.ndim == 1 else gain * weight.shape[1] ** -0.5)
    shutil.copytree(folder / "hf", folder / "mtp")
    save_file({f"mtp.{name}": each for name, each in mtp.state_dict().items()}, folder / "mtp/model_mtp.safetensors")

    ids = torch.tensor([case["prompt"] + case["tokens"]])
    language.register_forward_pre_hook(lambda _, __, given: seen.update(given), with_kwargs=True)
    states = model.model(ids, mm_token_type_ids=(ids == PLACEHOLDER).int(), **inputs).last_hidden_state
    before = torch.nn.functional.pad(states, (0, 0, 1, -1))
    x = mtp.fc(torch.cat([mtp.pre_fc_norm_embedding(seen["inputs_embeds"]), mtp.pre_fc_norm_hidden(before)], 2))
    mask = torch.full((ids.shape[1],) * 2, -torch.inf).triu(1)[None, None]
    x = mtp.layers[0](x, language.rotary_emb(x, seen["position_ids"][-3:]), mask)
    return model.lm_head(mtp.norm(x))[0, len(case["prompt"]) :].argmax(1)


def convert(folder, llama_cpp, gemma):
    converter = runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"))
    sys.modules["conversion.base"].TextModel.get_vocab_base_pre = lambda *_: "gemma4" if gemma else "qwen35"
    config = folder / "hf/config.json"  # transformers renames Flash-Next's sparse layers, which the converter misses.
    config.write_text(config.read_text().replace("indexed_attention", "full_attention"))
    for name, kind, flags in (
        ("model", "f32", ["--no-mtp"] * (not gemma)),
        ("mmproj", "f32", ["--mmproj"]),
        ("mmproj-q8_0", "q8_0", ["--mmproj"]),
    ):
        arguments = [str(folder / "hf"), "--outtype", kind, "--outfile", str(folder / f"{name}.gguf"), *flags]
        with mock.patch.object(sys, "argv", ["convert", *arguments]):
            converter["main"]()


@torch.no_grad()
def make(family, folder, llama_cpp):
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tokenizer = tokenizer_for(gemma := family.startswith("gemma"))
    printable = [i for i in range(CLOSING + 1, text.VOCABULARY) if re.fullmatch("[ -~]+", tokenizer.decode([i]))]
    model = hf.AutoModelForImageTextToText.from_config(
        FAMILIES[family](), dtype=torch.float32, attn_implementation="eager"
    )
    randomise(model.eval(), printable, gemma)
    model.save_pretrained(folder / "hf")
    tokenizer.save_pretrained(folder / "hf")
    pictures = [picture(*size, seed) for seed, size in enumerate(SIZES)]
    for index, each in enumerate(pictures):
        each.save(folder / f"{index}.png")
    inputs, counts = process(pictures, gemma, folder / "hf")
    parts, case = greedy_case(model, tokenizer, inputs, counts, gemma)
    (folder / "case.json").write_text(json.dumps(dict(parts=parts, counts=counts, case=case)))
    arrays = dict(
        inputs, embeddings=torch.cat(model.model.get_image_features(**inputs, return_dict=True).pooler_output)
    )
    if not gemma:
        ids = torch.tensor([case["prompt"]])
        arrays["positions"] = model.model.get_rope_index(ids, (ids == PLACEHOLDER).int(), inputs["image_grid_thw"])[0]
    if family == "qwen35":
        arrays["mtp_drafts"] = mtp_drafts(model, inputs, case, folder)
    np.savez(folder / "expected.npz", **{name: each.numpy() for name, each in arrays.items()})
    convert(folder, llama_cpp, gemma)


if __name__ == "__main__":
    source, replies, sys.stdout = Path(sys.argv[1]), sys.stdout, sys.stderr
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    for order in sys.stdin:
        family, folder = json.loads(order)
        make(family, Path(folder), source)
        print("done", file=replies, flush=True)
