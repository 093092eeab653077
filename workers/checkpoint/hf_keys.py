"""The keys of config.json that nothing reads. Each is harmless, or must keep a neutral value."""

from collections.abc import Collection, Mapping
from typing import Any

Neutral = Mapping[str, tuple[object, ...]]  # A key is accepted only at these values.

# They name the model or its tokens, serve training or other inputs than text, or say only what the tensors show.
HARMLESS = frozenset(
    """_name_or_path architectures auto_map model_type transformers_version dtype torch_dtype use_cache return_dict
    output_hidden_states output_attentions output_router_logits chunk_size_feed_forward id2label label2id problem_type
    bos_token_id eos_token_id pad_token_id initializer_range attention_dropout pretraining_tp router_aux_loss_coef
    router_jitter_noise attention_bias mlp_bias vision_config audio_config image_token_id video_token_id audio_token_id
    vision_start_token_id vision_end_token_id boi_token_id eoi_token_id boa_token_id eoa_token_id eoa_token_index
    vision_soft_tokens_per_image language_model_only""".split()  # noqa: SIM905
)
# transformers, vLLM or llama.cpp's converter acts on these although the config classes lack most. Null is neutral too.
NEUTRAL: Neutral = {
    "is_encoder_decoder": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False, "vision"),
    "attention_chunk_size": (),
    "per_layer_config": ({},),
    "no_rope_layers": ([],),
    "rope_interleaved": (False,),
    "is_neox_style": (True,),
    "logit_scale": (1,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
}
# These are RoPE parameters. transformers ignores vLLM's attn_factor, and it ignores mscale without mscale_all_dim.
HARMLESS_ROPE = frozenset(["type", "finetuned", "attn_factor", "mscale", "mrope_section", "mrope_interleaved"])
NEUTRAL_ROPE: Neutral = {"extrapolation_factor": (1,), "llama_4_scaling_beta": (0,)}


class Unsupported(ValueError):
    """The message names a feature of a config.json."""


def check_keys(config: Mapping[str, Any], read: Collection[str], own_neutral: Neutral, own_code: bool) -> None:
    """transformers ignores an unknown key, so such a key matters only to a model that brings its own code."""
    neutral = {**NEUTRAL, **own_neutral}
    for key, value in config.items():
        if value is None or key in read or key in HARMLESS:
            continue
        if key in neutral and value not in neutral[key]:
            raise Unsupported(f"{key} {value!r:.40}")
        if key not in neutral and own_code:
            raise Unsupported(f"the key {key!r:.100}, which the model's own code (auto_map) may read,")


def check_rope_keys(rope: Mapping[str, Any], read: Collection[str]) -> None:
    for key, value in rope.items():
        if not (value is None or key in read or key in HARMLESS_ROPE or value in NEUTRAL_ROPE.get(key, ())):
            raise Unsupported(f"the RoPE parameter {key!r:.100} = {value!r:.40}")
