"""`quant_method: fp8`, as Qwen, DeepSeek, transformers and AutoFP8 write it. DeepSeek-V4's experts are MXFP4."""

from typing import Annotated, Any

import msgspec

from tandem.workers.checkpoint.schemes import modelopt
from tandem.workers.checkpoint.schemes.fp4 import mxfp4_matrix
from tandem.workers.checkpoint.schemes.groups import GroupMatrix, Layout
from tandem.workers.checkpoint.schemes.module import Module, Unsupported
from tandem.workers.checkpoint.schemes.tiled import PER_TENSOR, tiled_matrix
from tandem.workers.checkpoint.storage import StoredTensor

_Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class Config(msgspec.Struct):
    weight_block_size: tuple[_Size, _Size] | None = None
    fmt: str | None = None


def layouts(raw: dict[str, Any]) -> list[Layout]:
    config = msgspec.convert(raw, Config, strict=False)
    if config.fmt not in (None, "e4m3"):
        raise Unsupported(f"FP8 with fmt {config.fmt!r:.40}")
    tile = config.weight_block_size

    def read(module: Module) -> GroupMatrix | StoredTensor:
        # Despite its name, weight_scale_inv multiplies. DeepSeek-V4 calls it scale.
        names = ("weight_scale_inv", "weight_scale", "scale") if tile else ("weight_scale", "weight_scale_inv")
        scale = next(filter(module.tensors.__contains__, names), names[0])
        if (weight := module.tensors.get("weight")) and weight.info.type in ("I8", "U8"):
            return mxfp4_matrix(module, "weight", scale)
        return tiled_matrix(module, "FP8", scale, tile or PER_TENSOR)

    name = f"FP8 in tiles of {tile[0]} by {tile[1]}" if tile else "FP8 with one scale a matrix"
    # ModelOpt adds its own keys to this config when it converts only the experts of an FP8 model.
    return [Layout(name, read), *modelopt.layouts(raw)]
