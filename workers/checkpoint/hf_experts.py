"""Shows the MoE settings and expert tensors of a safetensors folder as GGUF stores them."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.storage import StoredTensor
from tandem.workers.checkpoint.views import stack

_ROUTER = re.compile(r"(?:model\.)?layers\.(\d+)\.mlp\.gate\.weight")
# transformers saves a tensor for each expert, or one for them all.
_EXPERT = re.compile(
    r"(?:model\.)?layers\.(\d+)\.mlp\.experts\.(?:(\d{1,9})\.)?(gate|up|gate_up|down)_proj(?:\.weight)?"
)

_Count = Annotated[int, msgspec.Meta(gt=0)]


class _Config(msgspec.Struct):
    num_experts: _Count = 128
    num_local_experts: _Count | None = None  # This is the newer spelling.
    num_experts_per_tok: _Count = 8
    moe_intermediate_size: _Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None
    use_sliding_window: bool = False  # In this family it applies to every layer.


EXPERT_KEYS = frozenset(_Config.__struct_fields__)


def translate_experts(path: Path, raw: dict[str, Any]) -> dict[str, Any]:
    """Return the GGUF keys for the MoE settings of a Qwen config.json."""
    try:
        config = msgspec.convert(raw, _Config, strict=False)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{path}: {error}") from error
    for name, unsupported in (
        ("norm_topk_prob", not config.norm_topk_prob),
        ("decoder_sparse_step", config.decoder_sparse_step != 1),
        ("mlp_only_layers", config.mlp_only_layers),
        ("use_sliding_window", config.use_sliding_window),
    ):
        if unsupported:
            raise CheckpointError(f"{path}: {name} {getattr(config, name)} is not supported")
    return {
        "expert_count": config.num_local_experts or config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }


def stack_experts(folder: Path, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Give routers and experts their GGUF names, and stack separate experts. Other tensors stay as they are."""
    named, apart = {}, defaultdict[str, dict[int, StoredTensor]](dict)
    for name, tensor in stored.items():
        if router := _ROUTER.fullmatch(name):
            name = f"blk.{router[1]}.ffn_gate_inp.weight"
        elif expert := _EXPERT.fullmatch(name):
            name = f"blk.{expert[1]}.ffn_{expert[3]}_exps.weight"
            if expert[2]:
                apart[name][int(expert[2])] = tensor
                continue
        named[name] = tensor
    return named | {name: _stack(folder, name, experts) for name, experts in apart.items()}


def _stack(folder: Path, name: str, experts: dict[int, StoredTensor]) -> StoredTensor:
    if missing := [index for index in range(len(experts)) if index not in experts]:
        raise CheckpointError(f"{folder} lacks expert {missing[0]} of {name}")
    first, parts = experts[0], tuple(experts[index] for index in range(len(experts)))
    if any(part.info != first.info for part in parts):
        raise CheckpointError(f"{folder}: the experts of {name} differ in shape or type")
    return stack(parts)
