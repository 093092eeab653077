"""Translates ds4's drafter files into llama.cpp's names and keys.

ds4 keeps the release's `mtp.` tensor names, and leaves most settings to the target's file. The release's own folder
is opened under the same names.
"""

import re
from typing import Any

from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.draft_models.checkpoint_views import RenamedCheckpoint
from tandem.workers.weights.header import Header

MTP_FILE, DSPARK_FILE = "deepseek4_mtp_support", "deepseek4-dspark"  # These are values of `general.architecture`.
FAMILY = "deepseek4"

# These map ds4's prefixes to llama.cpp's, for the tensors outside the blocks.
_MTP_PREFIXES = {name: f"nextn.{name}" for name in ("e_proj.", "h_proj.", "enorm.", "hnorm.", "hc_head_")} | {
    "norm.": "nextn.shared_head_norm."
}
_DSPARK_PREFIXES = {
    "main_proj.": "fc.",
    "main_norm.": "enc.output_norm.",
    "norm.": "output_norm.",
    "hc_head_": "output_hc_",
    "markov_head.": "",
    "confidence_head.proj.": "conf_proj.",
}


def mtp_names(own: Checkpoint, layer: int) -> dict[str, str]:
    """Map llama.cpp's names for the MTP block, as the given layer, to the file's names."""
    return {
        f"blk.{layer}.{_renamed(rest, _MTP_PREFIXES) or rest}": name
        for name, block, rest in _parts(own)
        if block == "0"
    }


def has_dspark(own: Checkpoint) -> bool:
    return own.architecture == DSPARK_FILE or (own.architecture == FAMILY and "mtp.0.main_proj.weight" in own.tensors)


def as_dflash(own: Checkpoint, target: Checkpoint) -> Checkpoint:
    """Return a view of the DSpark drafter as a `dflash` file."""
    header, parts = Header(own), _parts(own)
    if target.architecture != FAMILY:
        header.refuse(f"this drafter is for a {FAMILY} model, and the target is {target.architecture}")

    def stated(key: str) -> Any:
        spellings = f"dspark.{key}", f"{FAMILY}.dspark.{key}", f"{FAMILY}.dspark_{key}"
        if not (values := [own.metadata[each] for each in spellings if each in own.metadata]):
            header.refuse(f"the key {spellings[0]} is missing")
        return values[0]

    aux_layers = stated("target_layer_ids")
    if not isinstance(aux_layers, list) or not all(isinstance(layer, int) for layer in aux_layers):
        header.refuse(f"dspark.target_layer_ids must list layers of the target, not {aux_layers!r:.40}")
    settings = block_settings(own, target) | {
        "block_count": len({block for _, block, _ in parts}),
        "block_size": stated("block_size"),
        "target_layers": [layer + 1 for layer in aux_layers],  # ds4 lists the layers whose outputs the drafter reads.
    }
    metadata = {f"dflash.{key}": value for key, value in settings.items()}
    metadata |= {"general.architecture": "dflash", "tokenizer.ggml.mask_token_id": stated("noise_token_id")}
    names = {name: _renamed(rest, _DSPARK_PREFIXES) or f"blk.{block}.{rest}" for name, block, rest in parts}
    held = names if own.architecture == FAMILY else own.tensors  # A folder holds the target's tensors too.
    return RenamedCheckpoint(own, {names.get(name, name): [name] for name in held}, metadata, target)


def block_settings(own: Checkpoint, target: Checkpoint) -> dict[str, Any]:
    """Return the target's settings, overridden by the drafter's. A drafter takes the last layer's SwiGLU limits."""
    keys = {**target.metadata, **own.metadata}
    settings = {key.removeprefix(f"{FAMILY}."): value for key, value in keys.items() if key.startswith(f"{FAMILY}.")}
    for key in ("swiglu_clamp_exp", "swiglu_clamp_shexp"):
        if isinstance(limits := settings.get(key), list) and limits:
            settings[key] = limits[-1]
    if (router := own.tensors.get("mtp.0.ffn_gate_inp.weight")) and router.shape:  # The target may be a pruned one.
        settings["expert_count"] = router.shape[0]
    return settings


def _parts(own: Checkpoint) -> list[tuple[str, str, str]]:
    """Return each tensor's name, its block's number, and its name within the block."""
    matches = (re.fullmatch(r"mtp\.(\d+)\.(.+)", name) for name in own.tensors)
    return [(match[0], match[1], match[2]) for match in matches if match]


def _renamed(name: str, prefixes: dict[str, str]) -> str | None:
    return next((ours + name[len(theirs) :] for theirs, ours in prefixes.items() if name.startswith(theirs)), None)
