"""Fuzzes well-formed GGUF files whose keys and shapes are wrong: every family and drafter, as far as the plan."""

import functools
import struct

import gguf

from fuzz.files import empty_folder, plan_or_refuse, write_sparse
from fuzz.mutation import parsed, spelled
from support.draft_models.deepseek_drafters import deepseek_drafter
from support.draft_models.drafters import KINDS, tiny_assistant, tiny_drafter, with_mtp
from support.models.deepseek import tiny_deepseek
from support.models.flash_next import tiny_flash_next
from support.models.tiny import tiny_model
from tandem.workers.models.registry import FAMILIES
from tandem.workers.sources.opening import open_checkpoint

_TYPES = {kind.name: kind.value for kind in gguf.GGMLQuantizationType}
_CODES = {bool: (7, "?"), int: (11, "q"), float: (12, "d")}
_OPTIONAL = (
    "rope.scaling.type",
    "rope.scaling.factor",
    "attention.sliding_window",
    "expert_count",
    "rope.dimension_count",
)
WORDS = [*_TYPES, *FAMILIES, "yarn", "linear", *(f"{family}.{key}" for family in FAMILIES for key in _OPTIONAL)]


@functools.cache
def _targets():
    return {family: tiny_model(family, 2) for family in ("qwen3", "gemma4")} | {"deepseek4": tiny_deepseek()}


def seeds():
    targets = _targets()
    models = targets | {"gpt-oss": tiny_model("gptoss", 3), "qwen4exp": tiny_flash_next()}
    cases = [((models.get(family) or tiny_model(family, 2)).gguf, "model") for family in FAMILIES]
    cases += [(tiny_model("gemma4e", 3).gguf, "model")]
    cases += [(with_mtp(tiny_model("qwen35")).gguf, "mtp"), (tiny_assistant(targets["gemma4"]).gguf, "gemma4")]
    cases += [(tiny_drafter(kind, targets["qwen3"], 1).gguf, "qwen3") for kind in KINDS]
    cases += [(tiny_deepseek("ds4").gguf, "model"), (deepseek_drafter("mtp", "inside"), "mtp")]
    cases += [(deepseek_drafter(kind, by), "deepseek4") for kind in ("mtp", "dspark") for by in ("llama.cpp", "ds4")]
    return spelled(_described(open_checkpoint(path)) | {"role": role} for path, role in cases)


def run(data):
    """`role` is "model", "mtp", or the family that the file drafts for."""
    if (case := parsed(data, keys=dict, tensors=dict, role=str)) is None:
        return False
    try:
        header = _header(case["keys"], case["tensors"])
    except (struct.error, LookupError, TypeError, ValueError, OverflowError, RecursionError):  # GGUF cannot say it.
        return False
    path = empty_folder() / "model.gguf"
    write_sparse(path, header)
    if target := _targets().get(case["role"]):
        return plan_or_refuse(target.gguf, path)
    return plan_or_refuse(path, spec_type="draft-mtp" if case["role"] == "mtp" else None)


def _described(checkpoint):
    def matters(key):
        return not key.startswith("tokenizer.") or key.endswith("mask_token_id")

    return {
        "keys": {key: value for key, value in checkpoint.metadata.items() if matters(key)},
        "tensors": {name: [info.type, info.shape] for name, info in checkpoint.tensors.items()},
    }


def _header(keys, tensors):
    """The gguf package's writer would refuse much of this. Every tensor starts at offset 0."""
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys))]
    for key, value in keys.items():
        kind, content = _value(value)
        parts += [_value(key)[1], struct.pack("<I", kind), content]
    for name, (kind, shape) in tensors.items():
        parts += [_value(name)[1], struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], _TYPES[kind], 0)]
    return b"".join(parts)


def _value(value):
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        items = [_value(item) for item in value]
        (kind,) = {kind for kind, _ in items} or {11}
        return 9, struct.pack("<IQ", kind, len(items)) + b"".join(content for _, content in items)
    kind, code = _CODES[type(value)]
    return kind, struct.pack(f"<{code}", value)
