"""Builds a tiny Qwen3.8-Flash-Next with transformers, and converts it with llama.cpp's converter. Run as a script.

It has a process of its own, because the converter changes the gguf package's table of names for this family.
"""

import functools
import json
import re
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

FOLDER, SOURCE = map(Path, sys.argv[1:3])
sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py"), str(Path(__file__).parents[2])]

import torch  # noqa: E402
import transformers as hf  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from transformers.modeling_layers import MtpLayerHC  # noqa: E402
from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling  # noqa: E402

from support.models import tiny_maker  # noqa: E402

EOS, DRAFT_LENGTH = 1, 3
LAYER_TYPES = ["linear_attention", "linear_attention", "full_attention", "linear_attention", "full_attention"]
# These are the release's names for the parts of transformers' MTP layer.
MTP_NAMES = dict(
    enorm="pre_fc_norm_embedding",
    hnorm="pre_fc_norm_hidden",
    e_proj="fc_embedding",
    h_proj="fc_hidden",
    mtp_block="layers.0",
    hyper_connection_mixer="hyper_connection_mixer",
)


def configure(**changes: object) -> hf.PreTrainedConfig:
    """The indexer's budget is small, so that all but the shortest prompt pass it."""
    rope = dict(rope_type="default", rope_theta=5e4, partial_rotary_factor=0.25)
    options = dict(
        vocab_size=tiny_maker.VOCABULARY,
        hidden_size=256,
        num_hidden_layers=len(LAYER_TYPES),
        layer_types=LAYER_TYPES,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=40960,
        rope_parameters=rope | dict(mrope_interleaved=True, mrope_section=[3, 3, 2]),
        linear_num_key_heads=4,
        linear_num_value_heads=12,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        output_gate_type="sigmoid",
        num_experts=7,
        num_experts_per_tok=3,
        moe_intermediate_size=96,
        shared_expert_intermediate_size=160,
        hc_lowrank=224,
        ple_layer_ids=[2],
        ple_embed_dim=6 * 96,
        heads_per_ngram=3,
        ngram_vocab_size_base=200,
        split_ngram_parts=4,
        indexer_n_heads=5,
        indexer_kv_heads=1,
        indexer_head_dim=96,
        indexer_budget=24,
        indexer_compress_ratio=4,
        bos_token_id=0,
        eos_token_id=EOS,
    )
    return hf.Qwen4ExpTextConfig(**options | changes)


def randomise(module: torch.nn.Module, printable: list[int]) -> None:
    for name, weight in module.named_parameters():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):  # Greedy text stays printable and never ends.
            weight.normal_(std=0.3 * weight.shape[1] ** -0.5)[printable] *= 10
        elif weight.ndim > 1:
            # The streams' gates are divided by 4, and the attention's choices must show.
            gains = {"mix_weight_down|inject": 5, "self_attn.o_proj": 3, "(out|down)_proj": 0.5, "": 1.2}
            gain = next(each for pattern, each in gains.items() if re.search(pattern, name))
            weight.normal_(std=gain * weight.shape[-1] ** -0.5)
        elif "norm" in name:  # A norm starts at 1, or at 0 where the model adds the 1.
            weight.add_(torch.empty_like(weight).uniform_(-0.4, 0.4))
        else:  # Some linear heads forget at once, some after hundreds of tokens.
            weight.uniform_(-3, 1)


def make_mtp_layer(printable: list[int]) -> MtpLayerHC:
    config = configure(num_hidden_layers=1, layer_types=["full_attention"], ple_layer_ids=[])
    config._attn_implementation = config._experts_implementation = "eager"
    parts = modeling.Qwen4ExpTextDecoderLayer, modeling.Qwen4ExpTextRMSNorm, modeling.Qwen4ExpTextGatedResidual
    layer = MtpLayerHC(config, *parts, 0).eval()
    randomise(layer, printable)
    return layer


def mtp_drafts(model: hf.PreTrainedModel, layer: MtpLayerHC, case: dict) -> list[dict]:
    """Return the greedy draft after each of the case's tokens, with the log-probabilities of its tokens.

    Position p takes token p and the streams of position p - 1, which are zeros at position 0.
    """
    text, seen, decoder = torch.tensor([case["prompt"] + case["tokens"]]), [], model.model
    hooks = [
        each.hyper_connection_mixer.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
        for each in (decoder, layer)
    ]
    model(text, use_cache=False)
    target, drafts = torch.cat([torch.zeros_like(seen[0][:, :1]), seen[0]], 1), []
    for end in range(len(case["prompt"]) + 1, text.shape[1]):
        tokens, streams, logprobs = text[:, :end], target[:, :end], []
        for _ in range(DRAFT_LENGTH):
            embedded = decoder.embed_tokens(tokens)
            angles = decoder.rotary_emb(embedded, torch.arange(tokens.shape[1]).expand(3, 1, -1))
            mask = modeling.create_compression_mask(
                config=layer.config, inputs_embeds=embedded, attention_mask=None, cache=None
            )
            best = model.lm_head(layer(embedded, streams, angles, mask, None, None)[:, -1:]).log_softmax(-1).max(-1)
            tokens, streams = torch.cat([tokens, best.indices], 1), torch.cat([streams, seen[-1][:, -1:]], 1)
            logprobs.append(best.values.item())
        drafts.append(dict(tokens=tokens[0, end:].tolist(), logprobs=logprobs))
    for hook in hooks:
        hook.remove()
    return drafts


def write_release(layer: MtpLayerHC) -> None:
    """Copy transformers' folder as the release has it: with the MTP block, and with the older name of a layer type."""
    release = shutil.copytree(FOLDER / "hf", FOLDER / "release")
    tensors = load_file(release / "model.safetensors")
    for name, weight in layer.state_dict().items():
        part, _, rest = name.partition(".")
        tensors[f"mtp.{MTP_NAMES[part]}.{rest}"] = weight
    save_file(tensors, release / "model.safetensors")
    config = json.loads((release / "config.json").read_text()) | dict(layer_types=LAYER_TYPES, mtp_num_hidden_layers=1)
    (release / "config.json").write_text(json.dumps(config))


def convert(name: str, *flags: str, merged: bool = True) -> None:
    converter = runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"))
    sys.modules["conversion.base"].TextModel.get_vocab_base_pre = lambda *_: "qwen35"
    sys.argv[1:] = [str(FOLDER / "release"), "--outtype", "f32", "--outfile", str(FOLDER / f"{name}.gguf"), *flags]
    from conversion.qwen4exp import Qwen4ExpTextModel as Model

    merges = Model._SHARED_INPUT_MERGES if merged else ()
    # The converter keeps its flags in the class.
    with mock.patch.multiple(Model, _SHARED_INPUT_MERGES=merges, no_mtp=False, mtp_only=False):
        converter["main"]()


@torch.no_grad()
def make() -> None:
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # Blocks tie at a score of 0. With this option, transformers gives a tie to the first.
    modeling.select_topk_indices = functools.partial(modeling.select_topk_indices, deterministic=True)
    tokenizer = tiny_maker.syllable_tokenizer(byte_level=True)
    ordinary = range(len(tiny_maker.SPECIAL), tiny_maker.VOCABULARY)
    printable = [i for i in ordinary if re.fullmatch("[ -~]+", tokenizer.decode([i]))]
    model = hf.AutoModelForCausalLM.from_config(configure(), dtype=torch.float32, attn_implementation="eager").eval()
    randomise(model, printable)
    in_prompts = printable + [EOS] * 30  # An n-gram never reaches across this token.
    cases = [tiny_maker.greedy_case(model, in_prompts, length) for length in tiny_maker.PROMPT_LENGTHS]
    (FOLDER / "cases.json").write_text(json.dumps(cases))
    layer = make_mtp_layer(printable)
    (FOLDER / "drafts.json").write_text(json.dumps([mtp_drafts(model, layer, case) for case in cases[:3]]))
    model.save_pretrained(FOLDER / "hf")
    tokenizer.save_pretrained(FOLDER / "hf")
    write_release(layer)
    convert("model", "--no-mtp")
    convert("separate", merged=False)
    convert("mtp-model", "--mtp")


if __name__ == "__main__":
    make()
