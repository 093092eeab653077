"""The GGUF keys that each kind of drafter file may hold."""

from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.models.deepseek4 import DEEPSEEK4
from tandem.workers.models.gemma4 import GEMMA4_LAYER_KEYS
from tandem.workers.models.known_keys import GQA_KEYS, MLP_KEYS, Keys, refuse_unknown_keys
from tandem.workers.models.registry import FAMILIES

_BLOCK_KEYS = Keys(
    """target_layers block_size sample_from_anchor embedding_scale logit_scale final_logit_softcapping
    conv_kernel_size conv_group_size selector_rank selector_top_k hidden_activation attention.causal attention.scale
    attention.value_scale attention.kv_lora_rank attention.rope_pattern attention.sliding_window
    attention.sliding_window_pattern hyper_connection.count hyper_connection.single_pass""",
    harmless="has_confidence_head target_hidden_size nextn_predict_layers",
)
_EAGLE3_KEYS = Keys(
    "target_layers norm_before_fc norm_before_residual attention.sliding_window final_logit_softcapping",
    harmless="target_hidden_size",
    neutral={"attention.sliding_window_pattern": (True,)},
)
_ASSISTANT_KEYS = Keys(
    "embedding_length_out",
    # Neither transformers nor llama.cpp caps an assistant's logits.
    harmless="nextn_predict_layers attention.shared_kv_layers final_logit_softcapping",
    neutral={"embedding_length_per_layer_input": (0,)},
)
# A file of any target family may be a drafter too, as a small model or as an MTP block.
KEYS = {name: family.keys for name, family in FAMILIES.items()} | {
    "dflash": GQA_KEYS + MLP_KEYS + _BLOCK_KEYS,
    "eagle3": GQA_KEYS + MLP_KEYS + _EAGLE3_KEYS,
    "gemma4-assistant": GEMMA4_LAYER_KEYS + _ASSISTANT_KEYS,
}


def refuse_unknown_drafter_keys(checkpoint: Checkpoint, family: str) -> None:
    if family == "dflash" and checkpoint.metadata.get("dflash.hyper_connection.count"):
        refuse_unknown_keys(checkpoint, family, DEEPSEEK4.keys + _BLOCK_KEYS)
    elif family in KEYS:
        refuse_unknown_keys(checkpoint, family, KEYS[family])
