"""Writes a trained drafter as a GGUF file, with the keys that llama.cpp's converter would write."""

import json
from collections.abc import Mapping
from pathlib import Path

import gguf
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from training import dflash2, eagle3


def write_eagle3(
    path: Path, sizes: eagle3.Sizes, weights: Mapping[str, Tensor], tokenizer: PreTrainedTokenizerFast
) -> None:
    """Write an EAGLE-3 file. Its context length is the training length, which the server uses as its window."""
    writer = _begin("eagle3", sizes, 1)
    writer.add_array("eagle3.target_layers", list(sizes.aux_layers))
    writer.add_uint32("eagle3.target_hidden_size", sizes.hidden)
    writer.add_bool("eagle3.norm_before_residual", False)
    writer.add_bool("eagle3.norm_before_fc", False)
    writer.add_vocab_size(len(tokenizer))
    writer.add_rope_dimension_count(sizes.head_dim)
    # The file uses interleaved RoPE, whereas training rotates the two halves of a head.
    paired = {
        name: weights[name].unflatten(0, (-1, 2, sizes.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        for name in ("blk.0.attn_q.weight", "blk.0.attn_k.weight")
    }
    _finish(writer, path, {**weights, **paired}, tokenizer)


def write_dflash2(
    path: Path, sizes: dflash2.Sizes, weights: Mapping[str, Tensor], tokenizer: PreTrainedTokenizerFast
) -> None:
    writer = _begin("dflash", sizes, sizes.layers)
    writer.add_causal_attention(False)
    writer.add_sliding_window(sizes.window)
    writer.add_array("dflash.attention.sliding_window_pattern", [True] * sizes.layers)
    writer.add_array("dflash.target_layers", list(sizes.aux_layers))
    writer.add_uint32("dflash.block_size", sizes.block)
    writer.add_uint32("dflash.conv_kernel_size", sizes.kernel)
    writer.add_uint32("dflash.conv_group_size", sizes.group)
    writer.add_uint32("dflash.selector_rank", sizes.rank)
    writer.add_uint32("dflash.selector_top_k", sizes.top_k)
    writer.add_mask_token_id(sizes.mask_token)
    _finish(writer, path, weights, tokenizer)


def _begin(architecture: str, sizes: dflash2.Sizes | eagle3.Sizes, layers: int) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_block_count(layers)
    writer.add_context_length(sizes.window)
    writer.add_embedding_length(sizes.hidden)
    writer.add_feed_forward_length(sizes.intermediate)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_key_length(sizes.head_dim)
    writer.add_value_length(sizes.head_dim)
    writer.add_rope_freq_base(sizes.theta)
    writer.add_layer_norm_rms_eps(sizes.epsilon)
    return writer


def _finish(
    writer: gguf.GGUFWriter, path: Path, weights: Mapping[str, Tensor], tokenizer: PreTrainedTokenizerFast
) -> None:
    """Write the tensors and the vocabulary, and replace any earlier file atomically."""
    _add_vocabulary(writer, tokenizer)
    for name, weight in weights.items():
        # fc's columns differ in scale as the target's channels do, which one scale per block cannot represent.
        kind = Type.F32 if weight.ndim != 2 else Type.F16 if name == "fc.weight" else Type.Q8_0
        writer.add_tensor(name, gguf.quantize(weight.detach().cpu().numpy(), kind), raw_dtype=kind)
    partial = path.with_suffix(".partial")
    writer.write_header_to_file(partial)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)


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
