"""`quant_method: mxfp4`, in which gpt-oss is released. Only its experts are quantised."""

from typing import Any

from tandem.workers.checkpoint.schemes.fp4 import mxfp4_matrix
from tandem.workers.checkpoint.schemes.groups import Layout


def layouts(raw: dict[str, Any]) -> list[Layout]:
    return [Layout("MXFP4", lambda module: mxfp4_matrix(module, "weight", "weight_scale"))]
