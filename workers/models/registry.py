"""The families, by the name that GGUF gives each."""

from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.models.architecture import Architecture
from tandem.workers.models.deepseek4 import deepseek4
from tandem.workers.models.gemma4 import gemma4
from tandem.workers.models.known_keys import refuse_unknown_keys
from tandem.workers.models.llama import llama
from tandem.workers.models.qwen import qwen2, qwen3, qwen3moe
from tandem.workers.models.qwen35 import qwen35
from tandem.workers.weights.header import Header

FAMILIES = {
    "llama": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3moe": qwen3moe,
    "qwen35": qwen35,
    "qwen35moe": qwen35,
    "gemma4": gemma4,
    "deepseek4": deepseek4,
}
_DRAFTERS = ("dflash", "eagle3", "gemma4-assistant")


def describe(checkpoint: Checkpoint) -> Architecture:
    header = Header(checkpoint)
    if checkpoint.architecture == "clip":
        header.refuse("this is a vision projector (mmproj), and only text is served; name the language model's file")
    if checkpoint.architecture in _DRAFTERS:
        header.refuse(f"this is a drafter ({checkpoint.architecture}); give it to -md, and its target to -m")
    if checkpoint.architecture not in FAMILIES:
        header.refuse(f"the family {checkpoint.architecture!r} is not supported; these are: {', '.join(FAMILIES)}")
    refuse_unknown_keys(checkpoint, checkpoint.architecture)
    architecture = FAMILIES[checkpoint.architecture](header)
    header.refuse_unclaimed()
    return architecture
