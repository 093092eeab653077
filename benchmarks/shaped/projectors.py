"""The keys and tensors of a real vision projector (mmproj), in F16 as it is usually published."""

from shaped.layers import Model
from shaped.tensors import Quant, Tensor, Type, norms

_WIDTH, _INNER, _BLOCKS, _OUTPUT = 1152, 4304, 27, 5120


def qwen38_mmproj(quant: Quant, layers: int | None) -> Model:
    def linear(name: str, rows: int, columns: int) -> list[Tensor]:
        return [Tensor(f"{name}.weight", (rows, columns), Type.F16, None), Tensor(f"{name}.bias", (rows,), value=0)]

    def norm(name: str) -> list[Tensor]:
        return [*norms("", _WIDTH, name), Tensor(f"{name}.bias", (_WIDTH,), value=0)]

    tensors = [Tensor(f"v.patch_embd.{name}", (_WIDTH, 3, 16, 16), Type.F16, None) for name in ("weight", "weight.1")]
    tensors += [Tensor("v.patch_embd.bias", (_WIDTH,), value=0)]
    tensors += [Tensor("v.position_embd.weight", (48 * 48, _WIDTH), value=None)]
    for at in (f"v.blk.{block}." for block in range(_BLOCKS)):
        tensors += norm(f"{at}ln1") + linear(f"{at}attn_qkv", 3 * _WIDTH, _WIDTH)
        tensors += linear(f"{at}attn_out", _WIDTH, _WIDTH) + norm(f"{at}ln2")
        tensors += linear(f"{at}ffn_up", _INNER, _WIDTH) + linear(f"{at}ffn_down", _WIDTH, _INNER)
    tensors += norm("v.post_ln") + linear("mm.0", 4 * _WIDTH, 4 * _WIDTH) + linear("mm.2", _OUTPUT, 4 * _WIDTH)
    vision = {
        "projection_dim": _OUTPUT,
        "image_size": 768,
        "patch_size": 16,
        "embedding_length": _WIDTH,
        "feed_forward_length": _INNER,
        "block_count": _BLOCKS,
        "attention.head_count": 16,
        "attention.layer_norm_epsilon": 1e-6,
        "spatial_merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "is_deepstack_layers": [False] * _BLOCKS,
    }
    keys = {"has_vision_encoder": True, "projector_type": "qwen3vl_merger", "use_gelu": True}
    return Model("clip", 0, keys | {f"vision.{key}": value for key, value in vision.items()}, tensors)
