"""The families, by the name that GGUF gives each."""

from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.models.architecture import Architecture
from tandem.workers.models.header import Header
from tandem.workers.models.llama import llama
from tandem.workers.models.qwen import qwen2, qwen3

FAMILIES = {"llama": llama, "qwen2": qwen2, "qwen3": qwen3}


def describe(checkpoint: Checkpoint) -> Architecture:
    header = Header(checkpoint)
    if checkpoint.architecture not in FAMILIES:
        header.refuse(f"the family {checkpoint.architecture!r} is not supported; these are: {', '.join(FAMILIES)}")
    architecture = FAMILIES[checkpoint.architecture](header)
    header.refuse_unclaimed()
    return architecture
