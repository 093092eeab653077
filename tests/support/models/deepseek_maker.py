"""Builds a tiny DeepSeek-V4 with transformers, in llama.cpp's dialect of GGUF and in ds4's. Run as a script.

The converter reads only the release's layout, with experts in MXFP4, so transformers' folder is rewritten first.
ds4's file is the converter's under ds4's keys and types, and transformers is then given the weights that it stands for.
"""

import json
import re
import runpy
import sys
from pathlib import Path

FOLDER, SOURCE = map(Path, sys.argv[1:3])
sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py"), str(Path(__file__).parents[2])]

import gguf  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
import transformers as hf  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

from support.models import tiny_maker  # noqa: E402
from support.models.tiny import random_blocks  # noqa: E402

RATIOS, HASHED_LAYERS = [0, 4, 128, 4], 2
YARN = dict(rope_type="yarn", factor=16.0, original_max_position_embeddings=256, beta_fast=32.0, beta_slow=1.0)
FP4_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP4_LEVELS = torch.cat([FP4_SIZES, -FP4_SIZES])
# As ds4's loader demands them of a Q2 file; any other matrix is F16.
DS4_TYPES = {
    "(gate|up)_exps": "IQ2_XXS",
    "down_exps": "Q2_K",
    r"_shexp|^output\.|\d\.attn_(q_[ab]|kv|output_[ab])\.": "Q8_0",
}


def configure() -> hf.PreTrainedConfig:
    """The window, the limit and the indexer's budget are small, so that short prompts meet them."""
    return hf.DeepseekV4Config(
        vocab_size=tiny_maker.VOCABULARY,
        hidden_size=256,
        num_hidden_layers=len(RATIOS),
        compress_ratios=RATIOS,
        num_hash_layers=HASHED_LAYERS,
        num_attention_heads=12,
        num_key_value_heads=1,
        head_dim=128,
        qk_rope_head_dim=16,
        q_lora_rank=160,
        o_groups=4,
        o_lora_rank=96,
        sliding_window=24,
        index_n_heads=16,
        index_head_dim=64,
        index_topk=14,
        n_routed_experts=7,
        num_experts_per_tok=3,
        moe_intermediate_size=512,
        swiglu_limit=1.5,
        rope_theta=2e3,
        rope_parameters=dict(YARN),
        max_position_embeddings=4096,
        num_nextn_predict_layers=0,
        tie_word_embeddings=False,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=None,
    )


def randomise(model: hf.PreTrainedModel, printable: list[int]) -> None:
    routers = [layer.mlp.gate for layer in model.model.layers[:HASHED_LAYERS]]
    for router in routers:  # Its integers cannot take the floats that all weights are given.
        router.tid2eid = None
    tiny_maker.randomise(model, printable)
    for router in routers:
        router.tid2eid = torch.rand(tiny_maker.VOCABULARY, router.num_experts).argsort()[:, : router.top_k].contiguous()
    for name, weight in model.state_dict().items():
        if ".experts." in name:
            blocks = weight.view(-1, 32)
            blocks.copy_(FP4_LEVELS[torch.randint(16, blocks.shape)] * 2.0 ** torch.randint(-7, -4, (len(blocks), 1)))
        elif name.endswith(("sinks", "position_bias")):
            weight.normal_()


def write_release(saved: Path, release: Path) -> None:
    tensors = {}
    for name, weight in load_file(saved / "model.safetensors").items():
        name = name.removeprefix("model.")
        for ours, theirs in (("embed_tokens", "embed"), ("hc_head.hc_", "hc_head_"), ("attn.norm.", "attn.kv_norm.")):
            name = name.replace(ours, theirs)
        if ".experts." in name:
            blocks = weight.unflatten(1, (-1, 32))
            exponents = (blocks.abs().amax(2) / 6).log2().ceil()
            levels = (blocks / 2 ** exponents[..., None]).flatten(1)
            codes = (torch.bucketize(levels.abs(), FP4_SIZES) + 8 * (levels < 0)).to(torch.uint8)
            assert FP4_LEVELS[codes.int()].equal(levels)
            tensors[name.replace(".weight", ".scale")] = (exponents + 127).to(torch.uint8)
            weight = codes[:, ::2] | codes[:, 1::2] << 4
        tensors[name] = weight
    config = json.loads((saved / "config.json").read_text())
    for key in ("compress_rates", "rope_parameters", "layer_types", "mlp_layer_types"):
        del config[key]
    config |= dict(compress_ratios=[*RATIOS, 0], num_hash_layers=HASHED_LAYERS, rope_scaling=YARN)
    (release / "config.json").write_text(json.dumps(config))
    save_file(tensors, release / "model.safetensors")


def convert(release: Path, into: Path) -> None:
    converter = runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"))
    sys.modules["conversion.base"].TextModel.get_vocab_base_pre = lambda *_: "joyai-llm"
    sys.argv[1:] = [str(release), "--outtype", "f32", "--outfile", str(into), "--model-name", "tiny-deepseek4"]
    converter["main"]()


def rewrite(source: Path, into: Path, change, dropped=(), added=None) -> None:
    """`change` gives a tensor's new data and type."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(into, "deepseek4")
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and not key.endswith(dropped):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in (added or {}).items():
        writer.add_uint32(f"deepseek4.{key}", value)
    for tensor in reader.tensors:
        data, kind = change(tensor)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def widened(tensor):
    if "_exps" not in tensor.name:
        return tensor.data, tensor.tensor_type
    return gguf.dequantize(tensor.data, tensor.tensor_type), gguf.GGMLQuantizationType.F32


def as_ds4(tensor, model: hf.PreTrainedModel):
    """It also gives the model the values that the new data stands for."""
    if tensor.data.ndim == 1 or "tid2eid" in tensor.name:
        return tensor.data, tensor.tensor_type
    name = next((name for pattern, name in DS4_TYPES.items() if re.search(pattern, tensor.name)), "F16")
    kind, values = gguf.GGMLQuantizationType[name], torch.tensor(widened(tensor)[0])
    weights = [part for each in model.parameters() for part in (each, *(each.chunk(2, 1) if each.ndim == 3 else ()))]
    (weight,) = [each for each in weights if each.shape == values.shape and each.equal(values)]
    if "_exps" in tensor.name:  # The gguf package cannot make these types.
        rows, seed = values.numel() // values.shape[-1], int(tensor.data_offset)
        data = random_blocks(name, rows, values.shape[-1], seed, spread=float(values.std())).reshape(
            *values.shape[:2], -1
        )
    else:
        data = gguf.quantize(values.numpy(), kind)
    weight.copy_(torch.from_numpy(np.array(gguf.dequantize(data, kind))))
    return data, kind


@torch.no_grad()
def make() -> None:
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tokenizer = tiny_maker.syllable_tokenizer(byte_level=True)
    ordinary = range(len(tiny_maker.SPECIAL), tiny_maker.VOCABULARY)
    printable = [i for i in ordinary if re.fullmatch("[ -~]+", tokenizer.decode([i]))]
    model = hf.AutoModelForCausalLM.from_config(configure(), dtype=torch.float32, attn_implementation="eager").eval()
    randomise(model, printable)

    def write_cases(name: str) -> None:
        cases = [tiny_maker.greedy_case(model, printable, length) for length in tiny_maker.PROMPT_LENGTHS]
        (FOLDER / f"{name}.json").write_text(json.dumps(cases))

    write_cases("llama.cpp")
    model.save_pretrained(FOLDER / "hf")
    tokenizer.save_pretrained(FOLDER / "release")
    write_release(FOLDER / "hf", FOLDER / "release")
    convert(FOLDER / "release", FOLDER / "llama.cpp.gguf")
    rewrite(FOLDER / "llama.cpp.gguf", FOLDER / "widened.gguf", widened)
    rewrite(
        FOLDER / "llama.cpp.gguf",
        FOLDER / "ds4.gguf",
        lambda tensor: as_ds4(tensor, model),
        dropped=("expert_gating_func", "swiglu_clamp_shexp", "embedding_length_out", "rope.scaling.type"),
        added=dict(vocab_size=tiny_maker.VOCABULARY, nextn_predict_layers=1),
    )
    write_cases("ds4")


if __name__ == "__main__":
    make()
