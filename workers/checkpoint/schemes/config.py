"""Finds a folder's quantisation config, and the scheme that reads it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.checkpoint.documents import read_json
from tandem.workers.checkpoint.schemes import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from tandem.workers.checkpoint.schemes.groups import Layout
from tandem.workers.checkpoint.schemes.module import Unsupported

METHODS: Mapping[str, Callable[[dict[str, Any]], list[Layout]]] = {
    "fp8": fp8.layouts,
    "compressed-tensors": compressed_tensors.layouts,
    "modelopt": modelopt.layouts,
    "awq": awq.layouts,
    "gptq": gptq.layouts,
    "mxfp4": mxfp4.layouts,
}
# Older exports say nothing in config.json, and describe themselves in one of these files.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


@dataclass(frozen=True)
class Quantisation:
    path: Path  # The config is in this file.
    method: str
    layouts: list[Layout]


def read_quantisation(folder: Path, config: Mapping[str, Any]) -> Quantisation | None:
    """`config` is the content of config.json. A scheme that is not supported is refused by name."""
    path, raw = folder / "config.json", _inside(config)
    if raw is None or "quant_method" not in raw:
        if side := next((name for name in SIDE_FILES if (folder / name).exists()), None):
            path, raw = folder / side, {"quant_method": SIDE_FILES[side]} | read_json(folder / side)
        elif raw is None:
            return None
    # MLX and old versions of bitsandbytes and ModelOpt name no method.
    implied = "modelopt" if "quant_algo" in raw else "bitsandbytes" if "load_in_4bit" in raw else None
    method = str(raw.get("quant_method") or implied or ("mlx" if "quantization" in config else None)).lower()
    if method.startswith("modelopt"):  # vLLM adds the algorithm to the name.
        method = "modelopt"
    if method not in METHODS:
        raise CheckpointError(f"{path}: quant_method {method!r:.40} is not supported; {', '.join(METHODS)} are")
    try:
        return Quantisation(path, method, METHODS[method](raw))
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{path}: the {method} quantisation config is invalid: {error}") from error
    except Unsupported as error:
        raise CheckpointError(f"{path}: {error} is not supported") from error


def stored_method(checkpoint: Checkpoint) -> str | None:
    """Return "gguf", a folder's `quant_method`, or None for a folder that is not quantised."""
    if checkpoint.container == "gguf":
        return "gguf"
    quantisation = read_quantisation(checkpoint.path, read_json(checkpoint.path / "config.json"))
    return quantisation.method if quantisation else None


def _inside(config: Mapping[str, Any]) -> dict[str, Any] | None:
    for level in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config", "quantization"):
            if isinstance(level, Mapping) and (raw := level.get(key)):
                return raw if isinstance(raw, dict) else {"quant_method": raw}
    return None
