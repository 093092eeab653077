"""The folders of Qwen2 and Qwen3, dense or MoE."""

from pathlib import Path
from typing import Any, ClassVar

import msgspec

from tandem.workers.checkpoint.hf_config import Count, HFModelType, Settings, decoder_settings
from tandem.workers.checkpoint.hf_keys import Neutral, Unsupported
from tandem.workers.checkpoint.tensor_names import LLAMA_NAMES, TensorNames, expert_names

MOE_NAMES = TensorNames(layer={"mlp.gate": "ffn_gate_inp", **expert_names("mlp.experts")})
EVERY_LAYER_HAS_EXPERTS: Neutral = {"decoder_sparse_step": (1,), "mlp_only_layers": ([],)}


class _Config(msgspec.Struct):
    num_experts: Count = 128
    num_local_experts: Count | None = None  # This is the newer spelling.
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    use_sliding_window: bool = False  # In this family it applies to every layer.


class _Qwen3MoE(HFModelType):
    read_keys = frozenset(_Config.__struct_fields__)
    neutral_keys: ClassVar[Neutral] = EVERY_LAYER_HAS_EXPERTS
    names = LLAMA_NAMES | MOE_NAMES

    def settings(self, config: dict[str, Any], folder: Path) -> Settings:
        own = msgspec.convert(config, _Config, strict=False)
        if own.use_sliding_window or not own.norm_topk_prob:
            raise Unsupported("use_sliding_window True" if own.use_sliding_window else "norm_topk_prob False")
        settings = decoder_settings(config)
        settings.keys |= {
            "expert_count": own.num_local_experts or own.num_experts,
            "expert_used_count": own.num_experts_per_tok,
            "expert_feed_forward_length": own.moe_intermediate_size,
        }
        return settings


TYPES = {
    "qwen2": HFModelType("qwen2", {"sliding_window": 4096}),
    "qwen3": HFModelType("qwen3", {"sliding_window": 4096, "head_dim": 128}),
    "qwen3_moe": _Qwen3MoE("qwen3moe"),
}
