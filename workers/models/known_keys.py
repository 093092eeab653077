"""The GGUF keys that several families share, and the check that refuses unknown ones.

An unknown key under the family's name may change the computation, so ignoring it could give wrong output.
"""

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
    """The keys that a family knows, without the family's prefix. `read` and `harmless` are separated by spaces."""

    read: str = ""
    harmless: str = ""  # These do not affect text, or only repeat what the tensors show. A final * matches any ending.
    # A key here is accepted only at these values.
    neutral: Mapping[str, tuple[object, ...]] = field(default_factory=dict)

    def __add__(self, other: "Keys") -> "Keys":
        return Keys(f"{self.read} {other.read}", f"{self.harmless} {other.harmless}", {**self.neutral, **other.neutral})

    def takes_any_value(self, key: str) -> bool:
        names = f"{self.read} {self.harmless}".split()
        return key in names or key.startswith(tuple(name[:-1] for name in names if name.endswith("*")))


COMMON_KEYS = Keys(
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
        "expert_gating_func": (0, 1),  # These mean unset and softmax.
        "expert_weights_norm": (True,),
        "expert_weights_scale": (0, 1),
        "rope.scaling.alpha": (0,),
        "rope.scaling.attn_factor": (1,),
        "rope.scaling.yarn_attn_factor": (1,),
        "rope.scaling.yarn_ext_factor": (-1, 1),
        "rope.scaling.yarn_log_multiplier": (0,),
    },
)
GQA_KEYS = COMMON_KEYS + Keys(
    "attention.value_length rope.scale_linear rope.scaling.attn_factor rope.scaling.yarn_attn_factor"
)
MLP_KEYS = Keys("feed_forward_length")
MOE_KEYS = Keys("expert_count expert_used_count expert_feed_forward_length")


def refuse_unknown_keys(checkpoint: Checkpoint, family: str, keys: Keys) -> None:
    metadata, prefix = checkpoint.metadata, f"{family}."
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
