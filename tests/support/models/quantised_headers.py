"""The config and the tensors' types and shapes of a quantised folder, for tests that need no values and no library."""

import json
import math
import os
import re

_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I32": 4, "I64": 8}


def _compressed(form, **weights):
    groups = {"group_0": dict(targets=["Linear"], weights=weights)}
    return dict(quant_method="compressed-tensors", format=form, config_groups=groups, ignore=["lm_head"])


# Each has its quantization_config, and the tensors of a matrix of r rows and c columns.
SCHEMES = {
    "fp8": (
        dict(quant_method="fp8", fmt="e4m3", weight_block_size=[128, 128]),
        lambda r, c: dict(weight=("F8_E4M3", r, c), weight_scale_inv=("F32", -(-r // 128), -(-c // 128))),
    ),
    "w4a16": (
        _compressed("pack-quantized", num_bits=4, type="int", symmetric=False, strategy="group", group_size=32),
        lambda r, c: dict(
            weight_packed=("I32", r, c // 8),
            weight_scale=("BF16", r, c // 32),
            weight_zero_point=("I32", r // 8, c // 32),
            weight_shape=("I64", 2),
        ),
    ),
    "w8a8": (
        _compressed("int-quantized", num_bits=8, type="int", strategy="channel"),
        lambda r, c: dict(weight=("I8", r, c), weight_scale=("BF16", r, 1), input_scale=("BF16", 1)),
    ),
    "nvfp4": (
        _compressed("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16),
        lambda r, c: dict(
            weight_packed=("U8", r, c // 2), weight_scale=("F8_E4M3", r, c // 16), weight_global_scale=("F32", 1)
        ),
    ),
    "modelopt": (
        dict(quant_method="modelopt", quant_algo="NVFP4"),
        lambda r, c: dict(weight=("U8", r, c // 2), weight_scale=("F8_E4M3", r, c // 16), weight_scale_2=("F32",)),
    ),
    "awq": (
        dict(quant_method="awq", bits=4, group_size=64, version="gemm"),
        lambda r, c: dict(qweight=("I32", c, r // 8), qzeros=("I32", c // 64, r // 8), scales=("F16", c // 64, r)),
    ),
    "gptq": (
        dict(quant_method="gptq", bits=4, group_size=64, desc_act=True),
        lambda r, c: dict(
            qweight=("I32", c // 8, r), qzeros=("I32", c // 64, r // 8), scales=("F16", c // 64, r), g_idx=("I32", c)
        ),
    ),
}


def described(folder, scheme):
    """Return the config and {name: (type, *shape)} of an unquantised folder, as if this scheme had quantised it."""
    config, tensors_of = SCHEMES[scheme]
    with open(folder / "model.safetensors", "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    tensors = {}
    for name, entry in header.items():
        if module := re.fullmatch(r"(.*_proj)\.weight", name):
            tensors |= {f"{module[1]}.{suffix}": each for suffix, each in tensors_of(*entry["shape"]).items()}
        elif name != "__metadata__":
            tensors[name] = entry["dtype"], *entry["shape"]
    return json.loads((folder / "config.json").read_text()) | {"quantization_config": config}, tensors


def header_of(tensors):
    header, end = {}, 0
    for name, (kind, *shape) in tensors.items():
        start, end = end, end + math.prod(shape) * _BYTES.get(kind, 1)
        header[name] = dict(dtype=kind, shape=shape, data_offsets=[start, end])
    return header


def write_folder(folder, config, tensors, values=None):
    """Every byte is zero, but for the arrays in `values`."""
    (folder / "config.json").write_text(json.dumps(config))
    header = header_of(tensors)
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for name, array in (values or {}).items():
            file.seek(start + header[name]["data_offsets"][0])
            file.write(array.tobytes())
    os.truncate(folder / "model.safetensors", start + max(each["data_offsets"][1] for each in header.values()))
    return folder
