"""Applies the RoPE settings of the command line, by changing the keys of an open checkpoint."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NoReturn

from tandem.placement.schema.plan import RopeOverrides
from tandem.workers.checkpoint.base import Checkpoint, CheckpointError

_CHANGES = "general.rope_overrides"  # This key of a changed checkpoint lists the changes, for its drafter.
_SCALING = (
    "type factor original_context_length attn_factor yarn_attn_factor yarn_beta_fast yarn_beta_slow yarn_truncate"
)
_LLAMA3_DIVISORS = "rope_freqs.weight"
# transformers gives each kind of layer of these families its own RoPE parameters.
_SEVERAL_ROPES = ("gemma4", "deepseek4")


def with_rope(checkpoint: Checkpoint, given: RopeOverrides | None) -> Checkpoint:
    """Return a checkpoint with these settings. A scaling factor raises its context length too."""
    if given is None:
        return checkpoint
    prefix = f"{checkpoint.architecture}."
    own = {key.removeprefix(prefix): value for key, value in checkpoint.metadata.items() if key.startswith(prefix)}
    _check(checkpoint, own, given)
    try:
        changes = _changes(own, given)
    except (KeyError, TypeError, ValueError, ArithmeticError):
        _refuse(checkpoint, "its own context length or RoPE keys are missing or wrong")
    changed = _with_keys(checkpoint, checkpoint.architecture, changes)
    if given.replaces_scaling and given.scaling:
        changed.tensors = {name: each for name, each in changed.tensors.items() if name != _LLAMA3_DIVISORS}
    return changed


def with_targets_rope(drafter: Checkpoint, family: str, target: Checkpoint) -> Checkpoint:
    """Return the checkpoint of a drafter that was trained as a part of its target, with the target's changes."""
    changes = target.metadata.get(_CHANGES)
    return _with_keys(drafter, family, changes) if isinstance(changes, dict) else drafter


def _changes(own: Mapping[str, Any], given: RopeOverrides) -> dict[str, Any]:
    """Return the keys to set, without the family's prefix. None removes a key."""
    old = {name: own.get(f"rope.scaling.{name}") for name in _SCALING.split()}
    old_factor = (old["factor"] or own.get("rope.scale_linear") or 1) if old["type"] != "none" else 1
    new = dict.fromkeys(old) if given.replaces_scaling and given.scaling else old | {"factor": old_factor}
    if given.factor:
        new |= {"factor": given.factor, "yarn_attn_factor": None}  # The file's value goes with the file's factor.
    if given.factor and new["type"] == "none":
        new["type"] = "linear"
    stated = {
        "type": given.scaling,
        "original_context_length": given.original_context_length,
        "yarn_beta_fast": given.beta_fast,
        "yarn_beta_slow": given.beta_slow,
        "yarn_truncate": given.truncate,
    }
    new |= {name: value for name, value in stated.items() if value is not None}
    factor, context = new["factor"] or 1, own["context_length"]
    if new["type"] == "yarn":
        new["original_context_length"] = trained = new["original_context_length"] or context
        longest = trained * factor
    else:
        longest = context * factor / old_factor if new["type"] != "none" else context
    if given.attention_scale:
        new["attn_factor"] = (new["attn_factor"] or 1) * given.attention_scale
    if given.attention_factor and new["type"] == "yarn":  # It replaces YaRN's own, which this key multiplies.
        new["attn_factor"] = given.attention_factor / (1 + 0.1 * math.log(max(factor, 1)))
    changes = {f"rope.scaling.{name}": value for name, value in new.items()} | {"rope.scale_linear": None}
    changes["context_length"] = max(given.context_length or context, round(longest) if given.factor else 0)
    return changes | ({"rope.freq_base": given.freq_base} if given.freq_base else {})


def _check(checkpoint: Checkpoint, own: Mapping[str, Any], given: RopeOverrides) -> None:
    if given.family not in (None, checkpoint.architecture):
        _refuse(
            checkpoint, f"--override-kv names a key of {given.family}, and this is a {checkpoint.architecture} model"
        )
    if given.replaces_scaling and checkpoint.architecture in _SEVERAL_ROPES:
        _refuse(checkpoint, "its layers have several kinds of RoPE; use --rope-scaling yarn and --rope-scale")
    if given.replaces_scaling and not given.scaling and _LLAMA3_DIVISORS in checkpoint.tensors:
        _refuse(checkpoint, "its Llama 3 scaling was computed for its own rope_theta; give a rope_type too")
    if given.rotary_fraction:
        head_dim = own.get("attention.key_length")
        rotated = own.get("rope.dimension_count", head_dim)
        if given.rotary_fraction != (rotated / head_dim if isinstance(head_dim, int) and head_dim else 1):
            _refuse(checkpoint, f"partial_rotary_factor {given.rotary_fraction} is not the model's own")
    sections = own.get("rope.dimension_sections")
    if given.sections and isinstance(sections, list) and tuple(sections[: len(given.sections)]) != given.sections:
        _refuse(checkpoint, f"mrope_section {list(given.sections)} is not the model's own")


def _with_keys(checkpoint: Checkpoint, family: str, changes: Mapping[str, Any]) -> Checkpoint:
    metadata = {
        **checkpoint.metadata,
        **{f"{family}.{key}": value for key, value in changes.items()},
        _CHANGES: changes,
    }
    changed = copy.copy(checkpoint)
    changed.metadata = {key: value for key, value in metadata.items() if value is not None}
    return changed


def _refuse(checkpoint: Checkpoint, cause: str) -> NoReturn:
    raise CheckpointError(f"{checkpoint.path}: the RoPE settings cannot be applied: {cause}") from None
