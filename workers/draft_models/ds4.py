"""ds4's drafters in llama.cpp's terms. They keep the release's `mtp.` names, and leave most settings to the target."""

import re
from typing import Any

from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.draft_models.renamed_checkpoint import RenamedCheckpoint
from tandem.workers.weights.header import Header

MTP_FILE, DSPARK_FILE = "deepseek4_mtp_support", "deepseek4-dspark"  # as `general.architecture` names them
FAMILY = "deepseek4"

# What lies around the blocks, by how its name begins.
_AROUND_MTP = {name: f"nextn.{name}" for name in ("e_proj.", "h_proj.", "enorm.", "hnorm.", "hc_head_")} | {
    "norm.": "nextn.shared_head_norm."
}
_AROUND_DSPARK = {
    "main_proj.": "fc.",
    "main_norm.": "enc.output_norm.",
    "norm.": "output_norm.",
    "hc_head_": "output_hc_",
    "markov_head.": "",
    "confidence_head.proj.": "conf_proj.",
}


def mtp_names(own: Checkpoint, layer: int) -> dict[str, str]:
    """For each of llama.cpp's names of the block as that layer, the file's."""
    return {
        f"blk.{layer}.{_respelt(rest, _AROUND_MTP) or rest}": name for name, block, rest in _parts(own) if block == "0"
    }


def as_dflash(own: Checkpoint, target: Checkpoint) -> Checkpoint:
    header, parts = Header(own), _parts(own)
    if target.architecture != FAMILY:
        header.refuse(f"this drafter is for a {FAMILY} model, and the target is {target.architecture}")

    def stated(key: str) -> Any:
        spellings = f"dspark.{key}", f"{FAMILY}.dspark.{key}", f"{FAMILY}.dspark_{key}"
        if not (values := [own.metadata[each] for each in spellings if each in own.metadata]):
            header.refuse(f"the key {spellings[0]} is missing")
        return values[0]

    taps = stated("target_layer_ids")
    if not isinstance(taps, list) or not all(isinstance(tap, int) for tap in taps):
        header.refuse(f"dspark.target_layer_ids must list layers of the target, not {taps!r:.40}")
    settings = block_settings(own, target) | {
        "block_count": len({block for _, block, _ in parts}),
        "block_size": stated("block_size"),
        "target_layers": [tap + 1 for tap in taps],  # These are the layers whose outputs it reads.
    }
    metadata = {f"dflash.{key}": value for key, value in settings.items()}
    metadata |= {"general.architecture": "dflash", "tokenizer.ggml.mask_token_id": stated("noise_token_id")}
    names = {name: _respelt(rest, _AROUND_DSPARK) or f"blk.{block}.{rest}" for name, block, rest in parts}
    return RenamedCheckpoint(own, {names.get(name, name): [name] for name in own.tensors}, metadata, target)


def block_settings(own: Checkpoint, target: Checkpoint) -> dict[str, Any]:
    """The file's over the target's. Of the limits, which are listed by layer, a drafter has the last."""
    keys = {**target.metadata, **own.metadata}
    settings = {key.removeprefix(f"{FAMILY}."): value for key, value in keys.items() if key.startswith(f"{FAMILY}.")}
    for key in ("swiglu_clamp_exp", "swiglu_clamp_shexp"):
        if isinstance(limits := settings.get(key), list) and limits:
            settings[key] = limits[-1]
    if (router := own.tensors.get("mtp.0.ffn_gate_inp.weight")) and router.shape:  # The target may be a pruned one.
        settings["expert_count"] = router.shape[0]
    return settings


def _parts(own: Checkpoint) -> list[tuple[str, str, str]]:
    """Each tensor's name, its block's number, and its name within the block."""
    matches = (re.fullmatch(r"mtp\.(\d+)\.(.+)", name) for name in own.tensors)
    return [(match[0], match[1], match[2]) for match in matches if match]


def _respelt(name: str, beginnings: dict[str, str]) -> str | None:
    return next((ours + name[len(theirs) :] for theirs, ours in beginnings.items() if name.startswith(theirs)), None)
