"""The folders of gpt-oss: the MXFP4 release, unquantised copies, and quantised ones with a matrix for each expert."""

from pathlib import Path
from typing import Any, ClassVar

import msgspec

from tandem.workers.checkpoint import views
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.hf_config import (
    Count,
    HFModelType,
    LayerCount,
    Settings,
    Translation,
    check_layer_types,
    decoder_settings,
)
from tandem.workers.checkpoint.hf_keys import Neutral
from tandem.workers.checkpoint.storage import StoredTensor
from tandem.workers.checkpoint.tensor_names import LLAMA_NAMES, TensorNames, expert_names
from tandem.workers.models.gpt_oss import ACTIVATION

_SLIDING, _FULL = "sliding_attention", "full_attention"
_NAMES = TensorNames(
    layer={
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        **expert_names("mlp.experts"),
        **{f"mlp.experts.{name}_proj_bias": f"ffn_{name}_exps.bias" for name in ("gate_up", "down")},
    }
)
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_DEFAULTS = {"head_dim": 64, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 150000.0}


class _Config(msgspec.Struct):
    num_hidden_layers: LayerCount
    intermediate_size: Count = 2880
    layer_types: list[str] | None = None
    sliding_window: Count = 128
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4


class _GptOss(HFModelType):
    # The release repeats two settings under the last two names, which only OpenAI's own code reads.
    read_keys = frozenset([*_Config.__struct_fields__, "experts_per_token", "initial_context_length"])
    neutral_keys: ClassVar[Neutral] = {"swiglu_alpha": (ACTIVATION.slope,), "swiglu_limit": (ACTIVATION.limit,)}
    names = LLAMA_NAMES | _NAMES

    def settings(self, config: dict[str, Any], folder: Path) -> Settings:
        own = msgspec.convert(config, _Config, strict=False)
        layer_types = own.layer_types or [_FULL if i % 2 else _SLIDING for i in range(own.num_hidden_layers)]
        check_layer_types(layer_types, own.num_hidden_layers, _SLIDING, _FULL)
        rope = {} if config.get("rope_parameters") or config.get("rope_scaling") else {"rope_parameters": _YARN}
        settings = decoder_settings(config | rope | {"layer_types": None})
        settings.keys |= {
            "attention.sliding_window": own.sliding_window,
            "attention.sliding_window_pattern": [kind == _SLIDING for kind in layer_types],
            "expert_count": own.num_local_experts,
            "expert_used_count": own.num_experts_per_tok,
            "expert_feed_forward_length": own.intermediate_size,
        }
        return settings

    def convert(self, tensors: dict[str, StoredTensor], config: Translation) -> dict[str, StoredTensor]:
        for at in [
            name.removesuffix("gate_up_exps.weight") for name in tensors if name.endswith("gate_up_exps.weight")
        ]:
            try:
                _separate_gate_and_up(tensors, at)
            except views.ViewError as error:
                raise CheckpointError(f"the experts of {at.removesuffix('.ffn_')} cannot be used: {error}") from error
        return tensors


def _separate_gate_and_up(tensors: dict[str, StoredTensor], at: str) -> None:
    """Gate and up alternate output by output. Fused experts are also transposed, except in the release's MXFP4."""
    for name in (f"{at}gate_up_exps.weight", f"{at}down_exps.weight"):
        if name in tensors and tensors[name].info.type != "MXFP4":
            tensors[name] = views.transposed(tensors[name])
    fused, bias = tensors.pop(f"{at}gate_up_exps.weight"), tensors.pop(f"{at}gate_up_exps.bias", None)
    for side, name in enumerate(("gate", "up")):
        tensors[f"{at}{name}_exps.weight"] = views.every_other_row(fused, side)
        if bias:
            shape = *bias.info.shape[:-1], (bias.columns + 1 - side) // 2
            tensors[f"{at}{name}_exps.bias"] = views.computed(shape, lambda each, side=side: each[..., side::2], bias)


TYPES: dict[str, HFModelType] = {"gpt_oss": _GptOss("gpt-oss", _DEFAULTS)}
