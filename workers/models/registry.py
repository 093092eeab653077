"""The list of supported model families, for GGUF files and safetensors folders alike."""

from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.models.architecture import Architecture
from tandem.workers.models.deepseek4 import DEEPSEEK4
from tandem.workers.models.gemma4 import GEMMA4
from tandem.workers.models.gpt_oss import GPT_OSS
from tandem.workers.models.hf import deepseek4, gemma4, gpt_oss, llama, qwen, qwen4exp, qwen35
from tandem.workers.models.known_keys import refuse_unknown_keys
from tandem.workers.models.llama import LLAMA
from tandem.workers.models.qwen import QWEN2, QWEN3, QWEN3_MOE
from tandem.workers.models.qwen4exp import QWEN4_EXP
from tandem.workers.models.qwen35 import QWEN3_NEXT, QWEN35, QWEN35_MOE
from tandem.workers.weights.header import Header

_FAMILIES = LLAMA, QWEN2, QWEN3, QWEN3_MOE, QWEN3_NEXT, QWEN35, QWEN35_MOE, QWEN4_EXP, GEMMA4, GPT_OSS, DEEPSEEK4
FAMILIES = {each.name: each for each in _FAMILIES}
HF_TYPES = llama.TYPES | qwen.TYPES | qwen35.TYPES | qwen4exp.TYPES | gemma4.TYPES | gpt_oss.TYPES | deepseek4.TYPES
_DRAFTERS = ("dflash", "eagle3", "gemma4-assistant")


def describe(checkpoint: Checkpoint) -> Architecture:
    """Read a model's architecture from its header, or raise `CheckpointError` if it cannot be served."""
    header = Header(checkpoint)
    if checkpoint.architecture == "clip":
        header.refuse("this is a vision projector (mmproj), and only text is served; name the language model's file")
    if checkpoint.architecture == "gptoss":
        header.refuse("Ollama's own layout of gpt-oss is not supported; use ggml-org's GGUF file or OpenAI's folder")
    if checkpoint.architecture in _DRAFTERS:
        header.refuse(f"this is a drafter ({checkpoint.architecture}); give it to -md, and its target to -m")
    if not (family := FAMILIES.get(checkpoint.architecture)):
        header.refuse(f"the family {checkpoint.architecture!r} is not supported; these are: {', '.join(FAMILIES)}")
    refuse_unknown_keys(checkpoint, family.name, family.keys)
    architecture = family.build(header)
    header.refuse_unused()
    return architecture
