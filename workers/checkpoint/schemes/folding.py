"""Replaces the tensors of each quantised module by one matrix, named `<module>.weight`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tandem.workers.checkpoint.base import CheckpointError, TensorInfo
from tandem.workers.checkpoint.schemes.config import Quantisation, read_quantisation
from tandem.workers.checkpoint.schemes.groups import GroupMatrix
from tandem.workers.checkpoint.schemes.module import Mismatch, Module
from tandem.workers.checkpoint.storage import StoredTensor
from tandem.workers.checkpoint.views import FLOAT_TYPES, stack

_Tensors = dict[str, StoredTensor]
_Matrix = GroupMatrix | StoredTensor

# Only a quantised module has one of these.
_QUANTISED = frozenset(
    """qweight qzeros scales g_idx weight_packed weight_shape weight_scale weight_scale_inv weight_scale_2
    weight_global_scale weight_zero_point weight_g_idx""".split()  # noqa: SIM905
)
# These are for engines that quantise the activations or the KV cache as the calibration did.
_UNUSED = frozenset(
    """input_scale input_global_scale input_zero_point activation_scale output_scale output_zero_point q_scale k_scale
    v_scale kv_scale prob_scale q_zero_point k_zero_point v_zero_point k_global_scale v_global_scale k_bias v_bias
    gate_up_proj_activation_scale down_proj_activation_scale""".split()  # noqa: SIM905
)
_MAX_FUSED_EXPERTS = 4096
_MAX_REPEATS = 4  # A pattern with more could take hours to match.


def fold_quantised(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> _Tensors:
    """`config` is the content of config.json, and `tensors` have the names that the files give them."""
    quantisation = read_quantisation(folder, config)
    plain: _Tensors = {}
    matrices: dict[str, _Matrix] = {}
    for name, own in _by_module(tensors).items():
        if quantisation:
            own = {suffix: tensor for suffix, tensor in own.items() if suffix not in _UNUSED}
        if _is_quantised(own, quantisation):
            if (bias := own.pop("bias", None)) and _has_bias(name, config, quantisation):
                plain[f"{name}.bias"] = bias
            matrices[f"{name}.weight"] = _read_module(folder, name, own, quantisation)
        else:
            plain |= {f"{name}.{suffix}" if name else suffix: tensor for suffix, tensor in own.items()}
    _sort_mlps(matrices, plain)
    return plain | {name: each.stored() if isinstance(each, GroupMatrix) else each for name, each in matrices.items()}


def _by_module(tensors: Mapping[str, StoredTensor]) -> dict[str, _Tensors]:
    modules = defaultdict[str, _Tensors](dict)
    for name, tensor in tensors.items():
        # transformers keeps fused experts in a parameter, so they have no `.weight`.
        if name.endswith("_proj_scale_inv"):
            name = name.removesuffix("_scale_inv") + ".weight_scale_inv"
        elif name.endswith("_proj_scales"):
            name = name.removesuffix("_scales") + ".weight_scale"
        elif name.endswith("_proj_blocks") and len(shape := tensor.info.shape) == 4:  # A row is [blocks, bytes].
            name = name.removesuffix("_blocks") + ".weight"
            tensor = replace(tensor, info=TensorInfo((*shape[:2], shape[2] * shape[3]), tensor.info.type))
        elif name.endswith("_proj") and tensor.info.type not in FLOAT_TYPES:
            name += ".weight"
        module, _, suffix = name.rpartition(".")
        modules[module][suffix] = tensor
    return modules


def _is_quantised(own: _Tensors, quantisation: Quantisation | None) -> bool:
    narrow = "weight" in own and own["weight"].block_bytes == 1
    return not _QUANTISED.isdisjoint(own) or (narrow and (quantisation is not None or "scale" in own))


def _has_bias(name: str, config: Mapping[str, Any], quantisation: Quantisation | None) -> bool:
    """AutoGPTQ saved a bias of zeros for every module that has none, and transformers and vLLM skip it."""
    if not quantisation or quantisation.method != "gptq":
        return True
    settings = text if isinstance(text := config.get("text_config"), Mapping) else config
    if settings.get("model_type") == "gpt_oss":
        return True
    if name.endswith(("q_proj", "k_proj", "v_proj")):  # Qwen2 has these biases, and no key says so.
        return bool(settings.get("attention_bias")) or settings.get("model_type") == "qwen2"
    if name.endswith(("o_proj", "gate_proj", "up_proj", "down_proj")):
        return bool(settings.get("attention_bias" if name.endswith("o_proj") else "mlp_bias"))
    return True


def _read_module(folder: Path, name: str, own: _Tensors, quantisation: Quantisation | None) -> _Matrix:
    if not quantisation or not quantisation.layouts:
        cause = "is quantised, but config.json has no quantization_config that says how"
        Module(folder, name, own, "").refuse(None, cause)
    if (weight := own.get("weight")) and len(weight.info.shape) == 3:
        experts = (_read_module(folder, name, each, quantisation) for each in _unstack(Module(folder, name, own, "")))
        return stack([each.stored() if isinstance(each, GroupMatrix) else each for each in experts])
    fitting, failures = [], []
    for layout in quantisation.layouts:
        module = Module(folder, name, own, f"{layout.name} ({quantisation.path.name})")
        try:
            matrix = layout.read(module)
            if extra := own.keys() - module.taken:
                module.refuse(min(extra), f"is there, but {module.scheme} has no such tensor")
            fitting.append((layout, matrix))
        except Mismatch as error:
            failures.append((len(module.taken & own.keys()), str(error)))
    if not fitting:  # The layout that took most tensors is the one that was meant.
        raise CheckpointError(max(failures, key=lambda failure: failure[0])[1])
    if len({(each.shape, each.group) if isinstance(each, GroupMatrix) else each.info for _, each in fitting}) == 1:
        return fitting[0][1]
    # 4-bit codes in groups of 128 have the tensors of half as many 8-bit codes in groups of 64.
    return max(fitting, key=lambda each: _closeness(quantisation.path, name, each[0].targets))[1]


def _unstack(module: Module) -> list[_Tensors]:
    """Return each expert's share of tensors that hold all the experts."""
    count = module.tensors["weight"].info.shape[0]
    for suffix, tensor in module.tensors.items():
        if tensor.info.shape[:1] != (count,) or not 0 < count <= _MAX_FUSED_EXPERTS:
            module.refuse(suffix, f"has shape {list(tensor.info.shape)}, which does not suit {count} experts")

    def share(tensor: StoredTensor, expert: int) -> StoredTensor:
        offset = tensor.offset + (tensor.end - tensor.offset) // count * expert
        return replace(tensor, info=TensorInfo(tensor.info.shape[1:], tensor.info.type), offset=offset)

    return [{suffix: share(each, expert) for suffix, each in module.tensors.items()} for expert in range(count)]


def _closeness(path: Path, name: str, targets: Sequence[str]) -> int:
    """As in compressed-tensors, a module's own name comes before a pattern, and a pattern before its class."""
    if name in targets:
        return 3
    for pattern in (target.removeprefix("re:") for target in targets if target.startswith("re:")):
        try:
            if len(re.findall(r"[*+{]|(?<!\()\?", pattern)) > _MAX_REPEATS or re.search(r"\)[*+{]", pattern):
                raise re.error("it has too many repeats")
            if re.match(pattern, name):
                return 2
        except (re.error, RecursionError, OverflowError) as error:
            raise CheckpointError(f"{path}: the target {pattern!r:.100} cannot be used: {error}") from error
    return int("Linear" in targets)


def _sort_mlps(matrices: dict[str, _Matrix], plain: _Tensors) -> None:
    """Sort the rows of gate and up as down's columns are, so that an MLP in activation order splits like any other."""
    for name, down in matrices.items():
        if not (name.endswith("down_proj.weight") and isinstance(down, GroupMatrix)):
            continue
        stem, index = name.removesuffix("down_proj.weight"), down.group_index
        gate, up = (matrices.get(f"{stem}{each}_proj.weight") for each in ("gate", "up"))
        if not (index and index.scattered and isinstance(gate, GroupMatrix) and isinstance(up, GroupMatrix)):
            continue
        has_bias = f"{stem}gate_proj.bias" in plain or f"{stem}up_proj.bias" in plain
        if gate.shape[0] == up.shape[0] == down.shape[1] and not has_bias:
            matrices[f"{stem}gate_proj.weight"] = replace(gate, row_index=index)
            matrices[f"{stem}up_proj.weight"] = replace(up, row_index=index)
            matrices[name] = replace(down, inputs_sorted=True)
