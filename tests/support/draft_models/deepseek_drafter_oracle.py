"""DeepSeek-V4's MTP and DSpark, put together from transformers' modules, which has neither. Run as a script.

MTP is wired as in llama.cpp, and DSpark as in DeepSeek's inference code. Their files come from llama.cpp's converter.
ds4's are those under ds4's names and keys.
"""

import functools
import json
import re
import runpy
import shutil
import sys
import types
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from support.models import deepseek_maker as maker  # It takes this script's arguments, and finds gguf.

# isort: split
import gguf
import numpy as np
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

BLOCKS = {"mtp": 1, "dspark": 2}
DSPARK = dict(dspark_block_size=5, dspark_noise_token_id=7, dspark_target_layer_ids=[0, 2, 3], dspark_markov_rank=32)
Q8_0 = gguf.GGMLQuantizationType.Q8_0


@functools.cache
def target():
    return hf.AutoModelForCausalLM.from_pretrained(maker.FOLDER / "hf", dtype=torch.float32).eval()


@functools.cache
def drafter(kind):
    """A model whose layers after the hashed ones, and whose end, are the drafter's; and the weights around them."""
    torch.manual_seed(BLOCKS[kind])
    config, count = maker.configure(), maker.HASHED_LAYERS + BLOCKS[kind]
    config.num_hidden_layers, config.layer_types = count, ["sliding_attention"] * count
    config.mlp_layer_types = config.mlp_layer_types[:count]
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    maker.randomise(model, [])
    width, rank, taps = config.hidden_size, DSPARK["dspark_markov_rank"], len(DSPARK["dspark_target_layer_ids"])

    def matrix(rows, columns):  # The converter always stores MTP's as Q8_0.
        values = torch.randn(rows, columns) * columns**-0.5
        return torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), Q8_0), Q8_0))

    def norm():
        return torch.empty(width).uniform_(0.6, 1.4)

    if kind == "mtp":
        return model, dict(e_proj=matrix(width, width), h_proj=matrix(width, width), enorm=norm(), hnorm=norm())
    markov = {f"markov_head.markov_w{i}": matrix(config.vocab_size, rank) * 2 for i in (1, 2)}
    others = {"main_proj": matrix(width, taps * width), "confidence_head.proj": matrix(1, width + rank)}
    return model, markov | others | dict(main_norm=norm())


def write_release(kind, release):
    """The target's, with the drafter as `mtp.0` and on."""
    (model, around), last = drafter(kind), BLOCKS[kind] - 1
    shutil.copytree(maker.FOLDER / "release", release)
    tensors, config = load_file(release / "model.safetensors"), json.loads((release / "config.json").read_text())
    model.save_pretrained(release / "own")
    maker.write_release(release / "own", release / "own")
    for name, weight in load_file(release / "own/model.safetensors").items():
        if (match := re.fullmatch(r"layers\.(\d)\.(.+)", name)) and int(match[1]) >= maker.HASHED_LAYERS:
            tensors[f"mtp.{int(match[1]) - maker.HASHED_LAYERS}.{match[2]}"] = weight
        elif name.startswith(("norm.", "hc_head_")):
            tensors[f"mtp.{last}.{name}"] = weight
    tensors |= {f"mtp.{0 if 'main' in name else last}.{name}.weight": weight for name, weight in around.items()}
    shutil.rmtree(release / "own")
    save_file(tensors, release / "model.safetensors")
    (release / "config.json").write_text(json.dumps(config | DSPARK | dict(num_nextn_predict_layers=1)))


def convert(kind, release, into):
    converter = runpy.run_path(str(maker.SOURCE / "convert_hf_to_gguf.py"))
    sys.modules["conversion.base"].TextModel.get_vocab_base_pre = lambda *_: "joyai-llm"
    options = ["--mtp"] if kind == "mtp" else ["--dspark", "--target-model-dir", str(release)]
    sys.argv[1:] = [str(release), "--outtype", "f32", "--outfile", str(into), *options]
    converter["main"]()


def tensors_as_ds4(kind, file):
    last = f"mtp.{BLOCKS[kind] - 1}."
    rules = {
        r"blk\.4\.nextn\.shared_head_|blk\.4\.nextn\.|blk\.4\.": "mtp.0.",
        r"blk\.": "mtp.",
        "output_hc_": f"{last}hc_head_",
        r"fc\.": "mtp.0.main_proj.",
        r"enc\.output_": "mtp.0.main_",
        "markov_": f"{last}markov_head.markov_",
        "conf_": f"{last}confidence_head.",
        "output_(?=norm)": last if kind == "dspark" else "",
    }
    for tensor in gguf.GGUFReader(file).tensors:
        name = next((re.sub(f"^({a})", b, tensor.name) for a, b in rules.items() if re.match(a, tensor.name)), "")
        if "eh_proj" in name:
            for half, data in zip("eh", np.split(tensor.data, 2, 1), strict=True):
                yield f"mtp.0.{half}_proj.weight", np.ascontiguousarray(data), tensor.tensor_type
        elif name.startswith("mtp."):
            yield name, tensor.data, tensor.tensor_type


def write(path, architecture, keys, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for key, (value, kinds) in keys.items():
        writer.add_key_value(key, value, *kinds)
    for name, data, kind in tensors:
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def whole_numbers(keys):
    number, array = gguf.GGUFValueType.UINT32, gguf.GGUFValueType.ARRAY
    return {key: (value, (array, number) if isinstance(value, list) else (number,)) for key, value in keys.items()}


def make(folder):
    folder = Path(folder)
    mtp_keys = {"deepseek4.expert_count": 7, "deepseek4.mtp_layer_count": 1, "deepseek4.nextn_predict_layers": 1}
    dspark_keys = {key.replace("_", ".", 1): value for key, value in DSPARK.items()} | {"dspark.stage_count": 2}
    # MTP comes last, since the converter keeps --mtp in a class.
    for kind, name, keys in (("dspark", "deepseek4-dspark", dspark_keys), ("mtp", "deepseek4_mtp_support", mtp_keys)):
        write_release(kind, folder / "release")
        convert(kind, folder / "release", file := folder / f"{kind}-llama.cpp.gguf")
        (folder / "release").rename(folder / f"{kind}-release")
        write(folder / f"{kind}-ds4.gguf", name, whole_numbers(keys), tensors_as_ds4(kind, file))
    # The converter never puts the block beside the model; people merge the two files.
    model, block = gguf.GGUFReader(maker.FOLDER / "llama.cpp.gguf"), gguf.GGUFReader(folder / "mtp-llama.cpp.gguf")
    fields = {key: field for key, field in model.fields.items() if not key.startswith(("GGUF.", "general.arch"))}
    keys = {key: (field.contents(), field.types) for key, field in fields.items()}
    keys |= whole_numbers({"deepseek4.block_count": 5, "deepseek4.nextn_predict_layers": 1})
    own = {each.name.replace("output_hc", "blk.4.nextn.hc_head"): each for each in block.tensors}
    named = {each.name: each for each in model.tensors} | {name: own[name] for name in own if name.startswith("blk.")}
    write(folder / "mtp-inside.gguf", "deepseek4", keys, ((k, v.data, v.tensor_type) for k, v in named.items()))


def streams_after_each_layer(tokens):
    outputs, layers = [], target().model.layers
    hooks = [layer.register_forward_hook(lambda _, __, streams: outputs.append(streams[0])) for layer in layers]
    target()(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return outputs


def rms(x, weight):
    return nn.functional.rms_norm(x, weight.shape, weight, target().config.rms_norm_eps)


def embed(tokens):
    return target().model.embed_tokens(torch.tensor(tokens))[:, None].expand(-1, target().config.hc_mult, -1)


def run_blocks(model, streams, start, visible, cache=None):
    """The streams after the drafter's blocks, and the logits."""
    positions, streams = torch.arange(start, start + len(streams))[None], streams[None].contiguous()
    turns = {"main": model.rotary_emb(streams, positions, "main")}
    mask = {"sliding_attention": torch.where(visible, 0, -torch.inf)[None, None]}
    for layer in model.layers[maker.HASHED_LAYERS :]:
        streams = layer(streams, attention_mask=mask, position_ids=positions, position_embeddings=turns, cache=cache)
    return streams[0], target().lm_head(model.norm(model.hc_head(streams)))[0]


def choose(logits):
    (best, second), (token, _) = logits.topk(2)
    return int(token), float(best - second) / 2


def mtp(model, around, tokens, outputs, count):
    """Position p joins token p with the streams of position p - 1, which at 0 are zeros."""
    tokens, states = list(tokens), torch.cat([torch.zeros_like(outputs[-1][:1]), outputs[-1]])
    for _ in range(count):
        start = max(0, len(tokens) - 2 * model.config.sliding_window)  # One block sees one window.
        joined = rms(embed(tokens[start:]), around["enorm"]) @ around["e_proj"].T
        joined = joined + rms(states[start:], around["hnorm"]) @ around["h_proj"].T
        back = torch.arange(len(joined))[:, None] - torch.arange(len(joined))
        streams, logits = run_blocks(model, joined, start, (back >= 0) & (back < model.config.sliding_window))
        token, gap = choose(logits[-1])
        tokens, states = [*tokens, token], torch.cat([states, streams[-1:]])
        yield token, gap


def dspark(model, around, tokens, outputs, count):
    """Every row sees the window before the last accepted token, and the whole block."""
    anchor, start = len(tokens) - 1, max(0, len(tokens) - 1 - model.config.sliding_window)
    features = torch.cat([outputs[layer][start:].mean(1) for layer in DSPARK["dspark_target_layer_ids"]], 1)
    context = rms(features @ around["main_proj"].T, around["main_norm"])[None]
    turns = model.rotary_emb(context, torch.arange(start, anchor)[None], "main")

    def update(own, _, layer, **__):
        attention = model.layers[layer].self_attn
        earlier = apply_rotary_pos_emb(attention.kv_norm(attention.kv_proj(context))[:, None], *turns)
        return [torch.cat([earlier, own], 2)]

    token, visible = tokens[-1], torch.ones(count, anchor - start + count, dtype=torch.bool)
    block = embed([token] + [DSPARK["dspark_noise_token_id"]] * (count - 1))
    for logits in run_blocks(model, block, anchor, visible, types.SimpleNamespace(update=update))[1]:
        token, gap = choose(logits + around["markov_head.markov_w2"] @ around["markov_head.markov_w1"][token])
        yield token, gap


def propose(kind, tokens, asks):
    (model, around), outputs, draft = drafter(kind), streams_after_each_layer(tokens), dict(mtp=mtp, dspark=dspark)
    drafts = [[*draft[kind](model.model, around, tokens[: n + 1], [each[:n] for each in outputs], k)] for n, k in asks]
    return [([token for token, _ in each], min(gap for _, gap in each)) for each in drafts]


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for order in sys.stdin:
        job, *arguments = json.loads(order)
        print(json.dumps(dict(make=make, propose=propose)[job](*arguments)), file=replies, flush=True)
