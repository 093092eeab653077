"""Reads the settings that llama-server and vLLM take from environment variables, and from llama.cpp's config.ini."""

import configparser
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from tandem.cluster.config import key_variables
from tandem.cluster.errors import ConfigError
from tandem.cluster.flags.rules import CommandLine
from tandem.cluster.process.paths import user_home
from tandem.workers.checkpoint.documents import read_text
from tandem.workers.sources import ollama_store

_PREFIX = "LLAMA_ARG_"
# Every other variable is named after its flag.
_IRREGULAR = {
    "BATCH": "batch-size",
    "UBATCH": "ubatch-size",
    "N_PARALLEL": "parallel",
    "ROPE_SCALING_TYPE": "rope-scaling",
    "SPEC_DRAFT_CACHE_TYPE_K": "spec-draft-type-k",
    "SPEC_DRAFT_CACHE_TYPE_V": "spec-draft-type-v",
    "SPEC_DRAFT_HF_REPO": "spec-draft-hf",
    "CHECKPOINT_MIN_SPACING_NT": "checkpoint-min-step",
    "STATIC_PATH": "path",
    "ENDPOINT_METRICS": "metrics",
    "ENDPOINT_PROPS": "props",
    "ENDPOINT_SLOTS": "slots",
    "THINK": "reasoning-format",
    "THINK_BUDGET": "reasoning-budget",
    "THINK_BUDGET_MESSAGE": "reasoning-budget-message",
}
# With one of these variables, a repository's name stands for other weights than Hugging Face's.
_OTHER_SOURCES = {"llama-server": ["MODEL_ENDPOINT"], "vllm": ["VLLM_USE_MODELSCOPE", "VLLM_MODEL_REDIRECT_PATH"]}
# Under vLLM, these load plugins or adapters, quantise activations, or replace the weights or the MoE routing.
_UNSUPPORTED_VLLM = (
    r"VLLM_(PLUGINS|.*LORA_(UPDATING|RESOLVER).*|.*_(INPUT_DTYPE|QUANT_CONFIG|LOAD_FORMAT|SIMULATION_.*))"
)


def variable_flags(environment: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Yield the name, flag and value of each `LLAMA_ARG_*`. A `LLAMA_ARG_NO_*` comes last, because it wins."""
    for name in sorted(environment, key=lambda name: (name.startswith(f"{_PREFIX}NO_"), name)):
        if name.startswith(_PREFIX) and name not in key_variables.OTHERS and environment[name]:
            yield name, flag_of_key(name), environment[name]


def config_file_flags(environment: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Yield the place, flag and value of each key in the machine's config.ini, then in the user's."""
    own = Path(environment.get("XDG_CONFIG_HOME") or f"{user_home()}/.config")
    for path in filter(os.path.isfile, (folder / "llama.cpp/config.ini" for folder in (Path("/etc"), own))):
        parser = configparser.ConfigParser(interpolation=None, strict=False, inline_comment_prefixes=";#")
        try:
            parser.read_string("\n".join(["[default]", *map(str.strip, read_text(path, downloaded=False).split("\n"))]))
        except configparser.Error:  # Its message quotes the line, which could hold the API key.
            raise ConfigError(f"{path} must hold only [sections] and lines such as `ctx-size = 8192`") from None
        for section in filter(parser.has_section, ("*", "default")):
            for key, value in parser.items(section):
                if key != "version":
                    yield f"{path}: {key}", flag_of_key(key), value.strip('"')


def refuse_unsupported(line: CommandLine, environment: Mapping[str, str]) -> None:
    """Refuse the variables that would change the model, or download it from elsewhere than Hugging Face."""
    names = [line.settings[name] for name in ("model", "model_draft") if name in line.settings]
    is_local = all(os.path.exists(os.path.expanduser(str(name))) or ollama_store.find(str(name)) for name in names)
    for variable in (name for name, value in environment.items() if value.lower() not in ("", "0", "false")):
        if line.program == "vllm" and re.fullmatch(_UNSUPPORTED_VLLM, variable):
            raise ConfigError(f"{variable} is not supported; unset it")
        if variable in _OTHER_SOURCES.get(line.program or "", ()) and not is_local:
            raise ConfigError(f"{variable} is not supported; download the model and give its path")


def flag_of_key(key: str) -> str:
    """Return the flag for a variable's name, or for a key of config.ini, which may be spelled either way."""
    name = key.upper().replace("-", "_").removeprefix(_PREFIX).removeprefix("LLAMA_")
    negation, name = ("no-", name[3:]) if name.startswith("NO_") else ("", name)
    return f"--{negation}{_IRREGULAR.get(name, name.lower().replace('_', '-'))}"
