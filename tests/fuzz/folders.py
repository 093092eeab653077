"""Fuzzes a safetensors folder's config, index and header, of a model or a drafter, as far as the plan."""

import json

from fuzz.files import empty_folder, plan_or_refuse, write_sparse
from fuzz.mutation import parsed, spelled
from support.draft_models.drafters import KINDS, tiny_drafter, with_mtp
from support.models.deepseek import tiny_deepseek
from support.models.quantised_headers import SCHEMES, described, header_of
from support.models.releases import as_released
from support.models.tiny import tiny_model
from tandem.workers.checkpoint import drafter_config, hf_config
from tandem.workers.checkpoint.schemes import awq, compressed_tensors, config, fp8, gptq, modelopt
from tandem.workers.models.hf import deepseek4, gemma4, gpt_oss, qwen, qwen35
from tandem.workers.models.registry import HF_TYPES

_STRUCTS = (hf_config._Config, hf_config._Rope, drafter_config._Options, gemma4._Rope)
_STRUCTS += tuple(family._Config for family in (deepseek4, gemma4, gpt_oss, qwen, qwen35))
_STRUCTS += (*(scheme.Config for scheme in (awq, compressed_tensors, fp8, gptq, modelopt)), compressed_tensors.Weights)
WORDS = [name for struct in _STRUCTS for name in struct.__struct_fields__]
WORDS += ["yarn", "linear", "llama3", "mistral", "qwen2", "sliding_attention", "BF16", "BOOL", "I64", "F4", "F8_E4M3"]
WORDS += [*HF_TYPES, "text_config", "linear_attention", "proportional", "hash_moe", "main", "compress"]
WORDS += [*config.METHODS, "MIXED_PRECISION", "FP8_PB_WO", "gptq_v2", "block", "tensor", "U8", "I8", "I32", "F8_E8M0"]


def seeds():
    target = tiny_model("qwen3", 2)
    cases = [_described(tiny_model(*which).hf) for which in [("llama", 3), ("qwen2", 2), ("qwen3moe", 2)]]
    cases += [_described(tiny_drafter(kind, target, 1).hf) | {"drafts": True} for kind in KINDS]
    wrapped = [as_released(model) for model in (tiny_model("gemma4moe"), with_mtp(tiny_model("qwen35")))]
    cases += map(_described, [*wrapped, tiny_model("gemma4", 3).hf, tiny_model("qwen35moe").hf, tiny_deepseek().hf])
    cases += [_described(tiny_model(family, 3).hf) for family in ("qwen3next", "gemma4e", "gptoss")]
    cases.append(_described(tiny_model("gptoss", 3).hf.with_name("release")))
    for family, scheme in [("qwen3moe", "gptq"), ("qwen3moe", "nvfp4"), *(("qwen3", each) for each in SCHEMES)]:
        settings, tensors = described(tiny_model(family).hf, scheme)
        cases.append({"config": settings, "header": header_of(tensors)})
    plain = _described(target.hf)
    yarn = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}}
    index = {"weight_map": {"lm_head.weight": "part.safetensors"}}
    return spelled([*cases, plain | {"config": plain["config"] | yarn, "index": index}])


def run(data):
    if (case := parsed(data, config=object, header=object)) is None:
        return False
    folder = empty_folder()
    (folder / "config.json").write_text(json.dumps(case.get("config")))
    if "index" in case:
        (folder / "model.safetensors.index.json").write_text(json.dumps(case["index"]))
    header = json.dumps(case.get("header")).encode()
    weights = folder / ("part.safetensors" if "index" in case else "model.safetensors")
    write_sparse(weights, len(header).to_bytes(8, "little") + header)
    return plan_or_refuse(_TARGET, folder) if case.get("drafts") else plan_or_refuse(folder)


_TARGET = tiny_model("qwen3", 2).gguf


def _described(folder):
    with open(folder / "model.safetensors", "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return {"config": json.loads((folder / "config.json").read_text()), "header": header}
