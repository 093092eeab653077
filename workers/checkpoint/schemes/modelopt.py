"""`quant_method: modelopt`, which NVIDIA's Model Optimizer writes. Older exports have only `hf_quant_config.json`."""

from collections.abc import Callable
from typing import Any

import msgspec

from tandem.workers.checkpoint.schemes.fp4 import nvfp4_matrix
from tandem.workers.checkpoint.schemes.groups import GroupMatrix, Layout
from tandem.workers.checkpoint.schemes.module import Module, Unsupported
from tandem.workers.checkpoint.schemes.tiled import PER_ROW, PER_TENSOR, tiled_matrix
from tandem.workers.checkpoint.storage import StoredTensor

# AWQ and SmoothQuant are not here, because they also scale each layer's input.
_ALGORITHMS: dict[str, Callable[[Module], GroupMatrix | StoredTensor]] = {
    "FP8": lambda module: tiled_matrix(module, "FP8", "weight_scale", PER_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": lambda module: tiled_matrix(module, "FP8", "weight_scale", PER_ROW),
    "FP8_PB_WO": lambda module: tiled_matrix(module, "FP8", "weight_scale", (128, 128)),
    **dict.fromkeys(
        ["NVFP4", "W4A16_NVFP4"], lambda module: nvfp4_matrix(module, "weight", "weight_scale_2", divides=False)
    ),
}


class Config(msgspec.Struct):
    quant_algo: str | None = None  # It is null if only the KV cache was quantised.
    quantized_layers: "dict[str, Config]" = {}


def layouts(raw: dict[str, Any]) -> list[Layout]:
    config = msgspec.convert(raw.get("quantization", raw), Config, strict=False)
    layers = config.quantized_layers.values() if config.quant_algo == "MIXED_PRECISION" else [config]
    used = sorted({layer.quant_algo.upper() for layer in layers if layer.quant_algo})
    if others := [name for name in used if name not in _ALGORITHMS]:
        raise Unsupported(f"ModelOpt's quant_algo {others[0]!r:.40}")
    # Two names of one layout differ only in the activations.
    return list({_ALGORITHMS[name]: Layout(name, _ALGORITHMS[name]) for name in used}.values())
