"""GGUF's names for the tensors of a safetensors folder.

The gguf package's map is not used. It accepts every family's spellings for any model, including those of exports that
order the rows of Q and K differently, and such a folder must be refused.
"""

import re

_LAYER = re.compile(r"(?:layers\.(\d+)|midlayer)\.(.*)")
_MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    # Only drafters have these.
    "fc": "fc",
    "hidden_norm": "enc.output_norm",
    "input_norm": "enc.output_norm",
    "candidate_selector.hidden_projection": "selector_hidden",
    "candidate_selector.predecessor_codebook": "selector_predecessor",
    "candidate_selector.successor_codebook": "selector_successor",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
}
_LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    # Only drafters have these.
    "hidden_norm": "attn_norm_2",
    "attention_conv.kernel_projection": "attn_conv_proj",
    "mlp_conv.kernel_projection": "ffn_conv_proj",
}
_LAYER_TENSORS = {"attention_conv.base_kernel": "attn_conv_base", "mlp_conv.base_kernel": "ffn_conv_base"}


def gguf_name(name: str) -> str:
    """Return GGUF's name. A name with no counterpart stays, so that an error can quote it as the user knows it."""
    path, at, modules = name.removeprefix("model."), "", _MODULES
    if layer := _LAYER.fullmatch(path):
        path, at, modules = layer[2], f"blk.{layer[1] or 0}.", _LAYER_MODULES
        if path in _LAYER_TENSORS:
            return at + _LAYER_TENSORS[path]
    module, _, kind = (f"{path}.weight" if path.endswith("_codebook") else path).rpartition(".")
    return f"{at}{modules[module]}.{kind}" if module in modules else name
