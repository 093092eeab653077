"""Writes a trained drafter under the keys that llama.cpp's converter gives a DFlash2."""

import json
from collections.abc import Mapping
from pathlib import Path

import gguf
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from training.dflash2 import Sizes


def write_gguf(
    path: Path, sizes: Sizes, weights: Mapping[str, Tensor], tokenizer: PreTrainedTokenizerFast, context: int
) -> None:
    writer = gguf.GGUFWriter(path, "dflash")
    writer.add_block_count(sizes.layers)
    writer.add_context_length(context)
    writer.add_embedding_length(sizes.hidden)
    writer.add_feed_forward_length(sizes.inner)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_key_length(sizes.head)
    writer.add_value_length(sizes.head)
    writer.add_rope_freq_base(sizes.theta)
    writer.add_layer_norm_rms_eps(sizes.epsilon)
    writer.add_causal_attention(False)
    writer.add_sliding_window(sizes.window)
    writer.add_array("dflash.attention.sliding_window_pattern", [True] * sizes.layers)
    writer.add_array("dflash.target_layers", list(sizes.taps))
    writer.add_uint32("dflash.block_size", sizes.block)
    writer.add_uint32("dflash.conv_kernel_size", sizes.kernel)
    writer.add_uint32("dflash.conv_group_size", sizes.group)
    writer.add_uint32("dflash.selector_rank", sizes.rank)
    writer.add_uint32("dflash.selector_top_k", sizes.top_k)
    writer.add_mask_token_id(sizes.mask_token)
    _add_vocabulary(writer, tokenizer)
    for name, weight in weights.items():
        # fc's columns differ in size as the target's channels do, which a block's one scale cannot follow.
        kind = Type.F32 if weight.ndim != 2 else Type.F16 if name == "fc.weight" else Type.Q8_0
        writer.add_tensor(name, gguf.quantize(weight.detach().cpu().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerFast) -> None:
    ids, merges = range(len(tokenizer)), json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    added = set(tokenizer.added_tokens_decoder)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
