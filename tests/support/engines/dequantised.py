"""Compares the engine on a quantised file with transformers on the weights that the file stands for."""

import gguf
import torch
import transformers

from support.engines.engine import complete, request, start_engine


def dequantised_model(model, weights):
    """`model` is a tiny qwen3 or unmerged qwen35, and `weights` are a quantised copy's values by GGUF name."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(model.hf).requires_grad_(False)
    family = gguf.MODEL_ARCH.QWEN3 if reference.config.model_type == "qwen3" else gguf.MODEL_ARCH.QWEN35
    names = gguf.get_tensor_name_map(family, reference.config.num_hidden_layers)
    for key, matrix in reference.named_parameters():
        if matrix.ndim == 2:
            values = torch.tensor(weights[names.get_name(key, [".weight"])])
            matrix.copy_(_in_transformers_order(key, values, reference.config) if "linear_attn" in key else values)
    return reference


def largest_logprob_error(model, path, weights, **options):
    """`path` is the quantised copy."""
    reference = dequantised_model(model, weights)
    with start_engine(path, **options) as engine:
        completions = complete(engine, [request(case.prompt, 8, logprobs=5) for case in model.cases])
    errors = []
    for case, completion in zip(model.cases, completions, strict=True):
        with torch.no_grad():
            expected = reference(torch.tensor([case.prompt + completion.tokens[:-1]])).logits[0, -8:].log_softmax(1)
        for row, ours in zip(expected, completion.logprobs, strict=True):
            errors += (row[ours.top_tokens] - torch.tensor(ours.top_logprobs)).abs().tolist()
    return float(torch.tensor(errors).max())


def _in_transformers_order(key, matrix, config):
    """transformers keeps a key head's value heads together. The converter deals them out in turn."""
    keys, size = config.linear_num_key_heads, config.linear_key_head_dim

    def gathered(rows):
        return rows.unflatten(0, (config.linear_num_value_heads // keys, keys, -1)).transpose(0, 1).flatten(0, 2)

    if "out_proj" in key:
        return gathered(matrix.T).T
    first = 2 * keys * size if "qkv" in key else 0
    return torch.cat([matrix[:first], gathered(matrix[first:])])
