"""Checks every supported pre-tokenizer against llama.cpp's server on the same file."""

import numpy as np
import pytest

from support.models.gguf_files import write_gguf
from support.oracles import llama_cpp
from tandem.cluster.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from tandem.cluster.text.tokenizer.tokenizer import load_tokenizer
from tandem.workers.sources.opening import open_checkpoint


def model_with(pre, path):
    """Write the smallest model that llama.cpp loads, with Llama 3's vocabulary."""
    real = open_checkpoint(llama_cpp.vocabulary("llama-bpe")).metadata
    keys = {key: value for key, value in real.items() if key.startswith("tokenizer.ggml.")}
    sizes = ("context_length", "embedding_length", "feed_forward_length")
    keys |= {f"llama.{size}": 32 for size in sizes} | {"llama.attention.layer_norm_rms_epsilon": 1e-5}
    keys |= {"tokenizer.ggml.pre": pre, "llama.block_count": 1, "llama.attention.head_count": 1}
    shapes = {"token_embd": (len(keys["tokenizer.ggml.tokens"]), 32), "output_norm": 32}
    shapes |= {f"blk.0.{name}_norm": 32 for name in ("attn", "ffn")}
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes |= {f"blk.0.{name}": (32, 32) for name in matrices}
    tensors = {f"{name}.weight": ("F32", np.ones(shape, np.float32)) for name, shape in shapes.items()}
    return write_gguf(path, keys, tensors)


@pytest.mark.external
@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_ids_are_llama_servers(pre, tmp_path):
    model = model_with(pre, tmp_path / "model.gguf")
    ours = load_tokenizer(open_checkpoint(model))
    texts = [text for text, _ in llama_cpp.tokenizer_cases("llama-bpe")]
    with llama_cpp.server(model) as client:
        for text in [*texts, "getHTTPResponse();\n// I'M done/\n/x <|eot_id|> 12345.678"]:
            theirs = client.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]
            assert ours.encode(text, add_special=True) == theirs, text
