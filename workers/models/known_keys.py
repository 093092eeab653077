"""The GGUF keys that each family knows. Any other key under the family's name may change the arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tandem.workers.checkpoint.base import Checkpoint, CheckpointError

# Keys outside the family's name describe the file, as quantisers' keys do. These are the exceptions.
REFUSED_PREFIXES = ("prism.hadamard.", "adapter.", "lilicorr.", "xielu.")
NEUTRAL_TOKENIZER_KEYS = {
    "tokenizer.ggml.normalizer.lowercase": (False,),
    "tokenizer.ggml.normalizer.strip_accents": (False,),
}


@dataclass(frozen=True)
class Keys:
    """The names lack the family's prefix. `read` and `harmless` are separated by spaces."""

    read: str = ""
    harmless: str = ""  # They change no logit of text, or the tensors show the same. A final * matches any ending.
    neutral: Mapping[str, tuple[object, ...]] = field(default_factory=dict)  # These values change nothing.

    def __add__(self, other: "Keys") -> "Keys":
        return Keys(f"{self.read} {other.read}", f"{self.harmless} {other.harmless}", {**self.neutral, **other.neutral})

    def takes_any_value(self, key: str) -> bool:
        names = f"{self.read} {self.harmless}".split()
        return key in names or key.startswith(tuple(name[:-1] for name in names if name.endswith("*")))


_COMMON = Keys(
    read="""block_count embedding_length attention.head_count attention.head_count_kv attention.key_length
    attention.layer_norm_rms_epsilon rope.dimension_count rope.freq_base rope.scaling.type rope.scaling.factor
    rope.scaling.original_context_length rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow
    rope.scaling.yarn_truncate context_length""",
    harmless="""vocab_size embedding_length_out feed_forward_length attention.value_length attention.layer_norm_epsilon
    expert_count expert_used_count expert_feed_forward_length expert_shared_count expert_shared_feed_forward_length
    expert_group_used_count rope.scaling.finetuned tensor_data_layout pooling_type classifier.*
    classifier_free_guidance rope.dimension_sections rope.section_order rope.mrope_* mrope_sections n_deepstack_layers
    vision.* audio.* mm.* image_token_id vision_start_token_id vision_end_token_id""",
    neutral={
        "attention.causal": (True,),
        "attention.rope_pattern": (True,),
        "attention.sliding_window": (0,),  # A window as long as the model's context is neutral too.
        "attention.max_alibi_bias": (0,),
        "attention.clamp_kqv": (0,),
        "attn_logit_softcapping": (0,),
        "final_logit_softcapping": (0,),
        "embedding_scale": (0, 1),
        "residual_scale": (0, 1),
        "logit_scale": (0, 1),
        "hidden_activation": ("silu", "swish"),
        "nextn_predict_layers": (0,),
        "leading_dense_block_count": (0,),
        "expert_group_count": (0, 1),
        "expert_gating_func": (0, 1),  # unset, or softmax
        "expert_weights_norm": (True,),
        "expert_weights_scale": (0, 1),
        "rope.scaling.alpha": (0,),
        "rope.scaling.attn_factor": (1,),
        "rope.scaling.yarn_attn_factor": (1,),
        "rope.scaling.yarn_ext_factor": (-1, 1),
        "rope.scaling.yarn_log_multiplier": (0,),
    },
)
_GQA = _COMMON + Keys("attention.value_length rope.scale_linear rope.scaling.attn_factor rope.scaling.yarn_attn_factor")
_DENSE = Keys("feed_forward_length")
_EXPERTS = Keys("expert_count expert_used_count expert_feed_forward_length")
_QWEN35 = _GQA + Keys(
    """nextn_predict_layers full_attention_interval attention.recurrent_layers ssm.conv_kernel ssm.group_count
    ssm.inner_size ssm.state_size ssm.time_step_rank""",
    neutral={"ssm.v_head_reordered": (True,)},  # Ollama's key
)
_GEMMA4 = _GQA + Keys(
    """feed_forward_length attention.sliding_window attention.sliding_window_pattern attention.key_length_swa
    attention.value_length_swa rope.dimension_count_swa rope.freq_base_swa""",
    neutral={"hidden_activation": ("gelu_pytorch_tanh",), "embedding_scale": (0,)},
)
_DEEPSEEK4 = (_COMMON + _EXPERTS) + Keys(
    """attention.compress_ratios attention.compress_rope_freq_base attention.sliding_window attention.q_lora_rank
    attention.output_group_count attention.output_lora_rank attention.indexer.head_count attention.indexer.key_length
    attention.indexer.top_k expert_gating_func expert_shared_count expert_weights_norm expert_weights_scale
    swiglu_clamp_exp swiglu_clamp_shexp hash_layer_count hyper_connection.count hyper_connection.epsilon
    hyper_connection.sinkhorn_iterations""",
    harmless="nextn_predict_layers mtp_layer_count checkpoint_variant dspark*",  # ds4's DSpark reader takes the last.
    neutral={"hyper_connection.single_pass": (False,)},
)
_BLOCK_DRAFTER = Keys(
    """target_layers block_size sample_from_anchor embedding_scale logit_scale final_logit_softcapping
    conv_kernel_size conv_group_size selector_rank selector_top_k hidden_activation attention.causal attention.scale
    attention.value_scale attention.kv_lora_rank attention.rope_pattern attention.sliding_window
    attention.sliding_window_pattern hyper_connection.count hyper_connection.single_pass""",
    harmless="has_confidence_head target_hidden_size nextn_predict_layers",
)

KEYS = {
    "llama": _GQA + _DENSE,
    "qwen2": _GQA + _DENSE + Keys(harmless="use_parallel_residual"),  # Qwen1.5's files set it, to no effect.
    "qwen3": _GQA + _DENSE,
    "qwen3moe": _GQA + _EXPERTS,
    "qwen35": _QWEN35 + _DENSE,
    "qwen35moe": _QWEN35 + _EXPERTS + Keys("expert_shared_feed_forward_length"),
    "gemma4": _GEMMA4
    + _EXPERTS
    + Keys("final_logit_softcapping attention.shared_kv_layers embedding_length_per_layer_input"),
    "deepseek4": _DEEPSEEK4,
    "dflash": _GQA + _DENSE + _BLOCK_DRAFTER,
    "eagle3": _GQA
    + _DENSE
    + Keys(
        "target_layers norm_before_fc norm_before_residual attention.sliding_window final_logit_softcapping",
        harmless="target_hidden_size",
        neutral={"attention.sliding_window_pattern": (True,)},
    ),
    "gemma4-assistant": _GEMMA4
    + Keys(
        "embedding_length_out",
        # Neither transformers nor llama.cpp caps an assistant's logits.
        harmless="nextn_predict_layers attention.shared_kv_layers final_logit_softcapping",
        neutral={"embedding_length_per_layer_input": (0,)},
    ),
}
_DEEPSEEK4_DFLASH = _DEEPSEEK4 + _BLOCK_DRAFTER


def refuse_unknown_keys(checkpoint: Checkpoint, family: str) -> None:
    metadata, prefix = checkpoint.metadata, f"{family}."
    keys = _DEEPSEEK4_DFLASH if family == "dflash" and metadata.get("dflash.hyper_connection.count") else KEYS[family]
    context = metadata.get(f"{prefix}context_length")
    for key, value in metadata.items():
        name = key.removeprefix(prefix)
        if key.startswith(prefix) and not keys.takes_any_value(name):
            neutral = keys.neutral.get(name, ())
        elif key.startswith(REFUSED_PREFIXES) or key in NEUTRAL_TOKENIZER_KEYS:
            neutral = NEUTRAL_TOKENIZER_KEYS.get(key, ())
        else:
            continue
        if name == "attention.sliding_window" and isinstance(value, int) and isinstance(context, int):
            value = value if value < context else 0
        if not neutral or any(each not in neutral for each in (value if isinstance(value, list) else [value])):
            raise CheckpointError(
                f"{checkpoint.path}: the key {key!r:.100} = {value!r:.40} is not supported for {family} models, "
                "and ignoring it could change the output"
            )
