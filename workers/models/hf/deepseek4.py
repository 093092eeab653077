"""DeepSeek-V4's own release, with its MTP or DSpark drafter, and the folders that transformers saves of it."""

from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np

from tandem.workers.checkpoint import views
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.checkpoint.hf_config import (
    Count,
    HFModelType,
    LayerCount,
    Positive,
    Settings,
    Translation,
    check_layer_types,
    decoder_settings,
)
from tandem.workers.checkpoint.hf_keys import Neutral, Unsupported
from tandem.workers.checkpoint.storage import StoredTensor
from tandem.workers.checkpoint.tensor_names import TensorNames

_RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_RATIOS = {"sliding_attention": 0, **_RATES}
_HC_PARTS, _PROJECTIONS = ("fn", "base", "scale"), {"w1": "gate", "w2": "down", "w3": "up"}
_COMPRESSOR = {"ape": "ape.weight", "wkv": "kv", "wgate": "gate", "norm": "norm"}
_DRAFTER_MODULES = """e_proj h_proj enorm hnorm norm main_proj main_norm markov_head.markov_w1 markov_head.markov_w2
confidence_head.proj""".split()  # noqa: SIM905
_DSPARK_KEYS = "dspark_block_size", "dspark_noise_token_id", "dspark_target_layer_ids", "dspark_markov_rank"

# The drafter keeps the names that ds4's files have. Where two names share a line, transformers saves the second.
_NAMES = TensorNames(
    model={
        **dict.fromkeys(("embed", "embed_tokens"), "token_embd"),
        **dict.fromkeys(("head", "lm_head"), "output"),
        "norm": "output_norm",
        **{f"{stem}_{part}": f"output_hc_{part}.weight" for stem in ("hc_head", "hc_head.hc") for part in _HC_PARTS},
    },
    layer={
        **{f"hc_{at}_{part}": f"hc_{at}_{part}.weight" for at in ("attn", "ffn", "head") for part in _HC_PARTS},
        "attn_norm": "attn_norm",
        "attn.attn_sink": "attn_sinks.weight",
        "attn.wq_a": "attn_q_a",
        "attn.q_norm": "attn_q_a_norm",
        "attn.wq_b": "attn_q_b",
        "attn.wkv": "attn_kv",
        **dict.fromkeys(("attn.kv_norm", "attn.norm"), "attn_kv_a_norm"),
        "attn.wo_a": "attn_output_a",
        "attn.wo_b": "attn_output_b",
        **{f"attn.compressor.{theirs}": f"attn_compressor_{ours}" for theirs, ours in _COMPRESSOR.items()},
        **{f"attn.indexer.compressor.{theirs}": f"indexer_compressor_{ours}" for theirs, ours in _COMPRESSOR.items()},
        "attn.indexer.wq_b": "indexer.attn_q_b",
        "attn.indexer.weights_proj": "indexer.proj",
        "ffn_norm": "ffn_norm",
        "ffn.gate": "ffn_gate_inp",
        "ffn.gate.bias": "exp_probs_b.bias",
        "ffn.gate.bias_vl": "exp_probs_b_vl.bias",
        "ffn.gate.tid2eid": "ffn_gate_tid2eid.weight",
        **{f"ffn.experts.{theirs}": f"ffn_{ours}_exps" for theirs, ours in _PROJECTIONS.items()},
        **{f"ffn.shared_experts.{theirs}": f"ffn_{ours}_shexp" for theirs, ours in _PROJECTIONS.items()},
        **{module: module for module in _DRAFTER_MODULES},
    },
    towers=("vision.", "aligner.", "image_"),
)


class _Config(msgspec.Struct):
    num_hidden_layers: LayerCount
    head_dim: Count = 512
    q_lora_rank: Count = 1024
    o_groups: Count = 8
    o_lora_rank: Count = 1024
    sliding_window: Count = 128
    index_n_heads: Count = 64
    index_head_dim: Count = 128
    index_topk: Count = 512
    n_routed_experts: Count = 256
    n_shared_experts: Count = 1
    num_experts_per_tok: Count = 6
    moe_intermediate_size: Count = 2048
    routed_scaling_factor: Positive = 1.5
    swiglu_limit: Positive = 10.0
    hc_mult: Count = 4
    hc_sinkhorn_iters: Count = 20
    hc_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    compress_rope_theta: Positive = 160000.0
    # Of each pair, the release has the first and transformers writes the second.
    compress_ratios: list[int] | None = None
    layer_types: list[str] | None = None
    num_hash_layers: int = 3
    mlp_layer_types: list[str] | None = None
    qk_rope_head_dim: Count | None = None
    partial_rotary_factor: Positive | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


class _DeepSeek4(HFModelType):
    read_keys = frozenset([*_Config.__struct_fields__, *_DSPARK_KEYS, "num_nextn_predict_layers", "expert_dtype"])
    neutral_keys: ClassVar[Neutral] = {
        "scoring_func": ("sqrtsoftplus",),
        "topk_method": ("noaux_tc",),
        "norm_topk_prob": (True,),
        "n_group": (1,),
        "compress_rates": (_RATES,),
        "compress_rate_csa": (4,),
        "compress_rate_hca": (128,),
    }
    names = _NAMES

    def settings(self, config: dict[str, Any], folder: Path) -> Settings:
        own = msgspec.convert(config, _Config, strict=False)
        window, compressed = (
            decoder_settings(config | rope | {"layer_types": None}, partial_rotation=True) for rope in _ropes(own)
        )
        keys = compressed.keys
        if (rope_type := keys.get("rope.scaling.type")) == "linear" or compressed.rope_freqs is not None:
            raise Unsupported("a RoPE scaling other than YaRN")
        if "rope.scaling.type" in window.keys or window.keys["rope.dimension_count"] != keys["rope.dimension_count"]:
            raise Unsupported("a `main` RoPE that is scaled, or differs in size from the `compress` one,")
        keys |= {
            "rope.scaling.type": rope_type or "none",
            "rope.freq_base": window.keys["rope.freq_base"],
            "attention.compress_rope_freq_base": keys["rope.freq_base"],
            "attention.compress_ratios": _compress_ratios(own),
            "attention.sliding_window": own.sliding_window,
            "attention.q_lora_rank": own.q_lora_rank,
            "attention.output_group_count": own.o_groups,
            "attention.output_lora_rank": own.o_lora_rank,
            "attention.indexer.head_count": own.index_n_heads,
            "attention.indexer.key_length": own.index_head_dim,
            "attention.indexer.top_k": own.index_topk,
            "expert_count": own.n_routed_experts,
            "expert_used_count": own.num_experts_per_tok,
            "expert_shared_count": own.n_shared_experts,
            "expert_feed_forward_length": own.moe_intermediate_size,
            "expert_weights_scale": own.routed_scaling_factor,
            "swiglu_clamp_exp": own.swiglu_limit,
            "hash_layer_count": _hash_layers(own),
            "hyper_connection.count": own.hc_mult,
            "hyper_connection.sinkhorn_iterations": own.hc_sinkhorn_iters,
            "hyper_connection.epsilon": own.hc_eps,
            **{key: config.get(key) for key in _DSPARK_KEYS},
        }
        return compressed

    def convert(self, tensors: dict[str, StoredTensor], config: Translation) -> dict[str, StoredTensor]:
        for name, tensor in tensors.items():
            if name.endswith("tid2eid.weight"):
                if tensor.info.type not in ("I32", "I64"):
                    raise CheckpointError(f"{name} must hold integers, not {tensor.info.type}")
                tensors[name] = views.computed(tensor.info.shape, np.asarray, tensor, kind="I32")
        return tensors


def _ropes(own: _Config) -> list[dict[str, Any]]:
    """Return the RoPE keys of the layers that have only a window, and those of the layers that compress."""
    given = own.rope_scaling or own.rope_parameters or {}
    main, compress = given.get("main"), given.get("compress")
    if not (isinstance(main, dict) and isinstance(compress, dict)):
        main = {"rope_theta": own.rope_theta}
        compress = given | {"rope_theta": own.compress_rope_theta}
    elif "yarn" in (compress.get("rope_type"), compress.get("type")) and compress.get("attention_factor") is None:
        raise Unsupported("a `compress` RoPE with YaRN's default attention_factor")
    # The half keeps rounding from losing a dimension.
    fraction = own.partial_rotary_factor or ((own.qk_rope_head_dim or own.head_dim // 8) + 0.5) / own.head_dim
    common = {"partial_rotary_factor": min(fraction, 1), "rope_scaling": None}
    return [common | {"rope_parameters": each} for each in (main, compress)]


def _compress_ratios(own: _Config) -> list[int] | None:
    if own.layer_types is None:
        return own.compress_ratios
    layer_types = own.layer_types[: own.num_hidden_layers]
    check_layer_types(layer_types, own.num_hidden_layers, *_RATIOS)
    return [_RATIOS[kind] for kind in layer_types]


def _hash_layers(own: _Config) -> int:
    if own.mlp_layer_types is None:
        return own.num_hash_layers
    kinds = own.mlp_layer_types[: own.num_hidden_layers]
    hashed = kinds.count("hash_moe")
    if kinds != ["hash_moe"] * hashed + ["moe"] * (own.num_hidden_layers - hashed):
        raise Unsupported("an mlp_layer_types that is not hash_moe for the first layers and moe for the others")
    return hashed


TYPES: dict[str, HFModelType] = {"deepseek_v4": _DeepSeek4("deepseek4", {"head_dim": 512, "num_key_value_heads": 1})}
