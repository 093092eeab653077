"""Compares the engine on a quantised file with transformers on the weights that the file stands for."""

import gguf
import torch
import transformers

from support.engine import complete, request, start_engine


def largest_logprob_error(model, path, weights, **options):
    """`path` is a quantised copy of the tiny qwen3 `model`, and `weights` its values by GGUF name."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(model.hf)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, reference.config.num_hidden_layers)
    reference.load_state_dict(
        {key: torch.tensor(weights[names.get_name(key, [".weight"])]) for key in reference.state_dict()}
    )
    with start_engine(path, **options) as engine:
        completions = complete(engine, [request(case.prompt, 8, logprobs=5) for case in model.cases])
    errors = []
    for case, completion in zip(model.cases, completions, strict=True):
        with torch.no_grad():
            expected = reference(torch.tensor([case.prompt + completion.tokens[:-1]])).logits[0, -8:].log_softmax(1)
        for row, ours in zip(expected, completion.logprobs, strict=True):
            errors += (row[ours.top_tokens] - torch.tensor(ours.top_logprobs)).abs().tolist()
    return float(torch.tensor(errors).max())
