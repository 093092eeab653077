"""Drives the authors' drafter modules, on hidden states from transformers.

`drafters.py` runs this as a script, which answers one call for each line of its input, since imports are slow.
"""

import functools
import json
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.qwen4_exp import modeling_qwen4_exp

LLAMA_CPP, PACKAGES = map(Path, sys.argv[1:3])
sys.path[:0] = map(str, [LLAMA_CPP, LLAMA_CPP / "gguf-py", PACKAGES, Path(__file__).parents[2]])
for package in ("", ".models", ".models.dspark", ".models.eagle3", ".models.mtp"):
    # Their __init__ files import a whole training stack.
    shell = sys.modules[f"speculators{package}"] = types.ModuleType(f"speculators{package}")
    shell.__path__ = [str(PACKAGES / shell.__name__.replace(".", "/"))]

from dflash.model import extract_context_feature  # noqa: E402

from support.draft_models import drafter_maker as maker  # noqa: E402
from support.draft_models.assistant_maker import make_assistant  # noqa: E402

Drafts = Iterator[tuple[int, float]]  # a token and its margin


@functools.cache
def load_target(folder: Path) -> hf.PreTrainedModel:
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@functools.cache
def load_drafter(folder: Path) -> nn.Module:
    config = json.loads((folder / "config.json").read_text())
    if "backbone_hidden_size" in config:
        return hf.Gemma4AssistantForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    if "mtp_num_hidden_layers" in config:
        model = maker.mtp_layer(hf.AutoConfig.from_pretrained(folder, attn_implementation="eager"))
    else:
        model = maker.assemble(config)
    stored = load_file(folder / "model.safetensors")
    model.load_state_dict({name: stored[published] for name, published in maker.published_names(model).items()})
    return model


def own_or_borrowed(model: nn.Module, target: hf.PreTrainedModel) -> tuple[Callable, nn.Module]:
    """These are the weights alone, without the factor by which Gemma scales its embeddings."""
    table = getattr(model, "embed_tokens", target.model.embed_tokens).weight
    return functools.partial(nn.functional.embedding, weight=table), getattr(model, "lm_head", target.lm_head)


def choose(model: nn.Module, logits: Tensor) -> tuple[int, float]:
    (best, second), (row, _) = logits.flatten().topk(2)
    return int(row + model.d2t[row] if hasattr(model, "d2t") else row), float(best - second)


def draft_block(model, target, states: list[Tensor], tokens: Tensor, k: int, window: int | None) -> Drafts:
    options, n = model.options | model.options.get("dflash_config", {}), len(tokens) - 1
    first = 0 if "markov_rank" in options and options.get("sample_from_anchor", True) else 1
    block = torch.tensor([[tokens[n], *[model.mask_token_id] * (k + first - 1)]])
    embed, head = own_or_borrowed(model, target)
    for layer, kind in zip(model.layers, options["layer_types"], strict=True):
        trained = options["sliding_window"] if kind == maker.SLIDING else None
        layer.self_attn.sliding_window = min(filter(None, (trained, window)), default=None)
    # The dflash package's MLX model calls the target's embedding with its scale. speculators trains without it.
    scale = 1 if "speculators_model_type" in options else getattr(target.model.embed_tokens, "embed_scale", 1)
    hidden = model(
        position_ids=torch.arange(n + block.shape[1])[None],
        noise_embedding=embed(block) * options.get("input_embedding_scale", scale),
        target_hidden=extract_context_feature(states, model.target_layer_ids),
    )[:, first:]
    logits, previous = model.compute_logits(hidden, head)[0], int(tokens[n])
    if hasattr(model, "candidate_selector"):
        path = model.propose(hidden, tokens[n:], head, 0.0)[0][0].tolist()
        for j, (before, token) in enumerate(zip([previous, *path], path, strict=False)):
            yield token, selector_margin(model.candidate_selector, hidden[0, j], logits[j], before, token)
        return
    for j, row in enumerate(logits):
        if hasattr(model, "markov_head"):
            row = row + model.markov_head.block_bias(
                prev_token_ids=torch.tensor([[previous]]), hidden_states=hidden[:, [j]]
            )
        previous, margin = choose(model, row)
        yield previous, margin


def selector_margin(selector: nn.Module, hidden: Tensor, logits: Tensor, before: int, token: int) -> float:
    """A token loses by dropping out of the candidates, or to a rival that is among them and scores higher."""
    query = selector.predecessor_codebook.weight[before] * selector.hidden_projection(hidden)
    scores = logits + selector.successor_codebook.weight @ query
    last_in, first_out = logits.topk(selector.top_k + 1).values[-2:]
    margins = torch.maximum(scores[token] - scores, last_in - logits)
    margins[token] = logits[token] - first_out
    return float(margins.min())


def draft_chain(model, step: Callable, tokens: Tensor, features: Tensor, k: int, window: int | None) -> Drafts:
    """`step` gives every slot's next state and logits. With one causal layer, a rerun equals a KV cache."""
    for _ in range(k):
        positions = torch.arange(len(tokens))
        behind = positions[:, None] - positions
        mask = torch.where((behind >= 0) & (behind < (window or len(tokens))), 0, -torch.inf)
        following, logits = step(tokens[None], features, positions[None], mask[None, None])
        token, margin = choose(model, logits[0, -1])
        tokens, features = torch.cat([tokens, torch.tensor([token])]), torch.cat([features, following[:, -1:]], 1)
        yield token, margin


def draft_eagle(model, target, states: list[Tensor], tokens: Tensor, k: int, window: int | None) -> Drafts:
    (embed, head), rotary = own_or_borrowed(model, target), LlamaRotaryEmbedding(model.config)
    depth = target.config.num_hidden_layers
    taps = model.options.get("eagle_aux_hidden_state_layer_ids", [2, depth // 2, depth - 3])
    tapped = getattr(model, "input_norm", nn.Identity())(torch.cat([states[tap] for tap in taps], -1))

    def step(tokens: Tensor, features: Tensor, positions: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.cat([embed(tokens), features], -1)
        hidden = model.layers[0](both, attention_mask=mask, position_embeddings=rotary(both, positions))
        return hidden, head(model.norm(hidden))

    return draft_chain(model, step, tokens[1:], model.fc(tapped), k, window)


def draft_mtp(model, target, states: list[Tensor], tokens: Tensor, k: int, window: int | None) -> Drafts:
    def step(tokens: Tensor, features: Tensor, positions: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        has_mrope = "mrope_section" in target.config.rope_parameters
        turns = target.model.rotary_emb(features, positions.expand(3, 1, -1) if has_mrope else positions.view(1, -1))
        hidden = model(features, target.model.embed_tokens(tokens), attention_mask=mask, position_embeddings=turns)
        return hidden, target.lm_head(hidden)

    return draft_chain(model, step, tokens, nn.functional.pad(states[-1], (0, 0, 1, 0)), k, window)


def draft_assistant(model, target, states: list[Tensor], tokens: Tensor, k: int, window: int | None) -> Drafts:
    run = target.model(tokens[None, :-1], use_cache=False, return_shared_kv_states=True)
    token, state, position = tokens[None, -1:], states[-1][:, -1:], torch.tensor([[len(tokens) - 1]])
    for _ in range(k):
        both = torch.cat([target.model.embed_tokens(token), state], -1)
        out = model(inputs_embeds=both, position_ids=position, shared_kv_states=run.shared_kv_states)
        drafted, margin = choose(model, out.logits)
        token, state = torch.tensor([[drafted]]), out.last_hidden_state
        yield drafted, margin


def propose(drafter: str, target_folder: str, text: list[int], asks: list[list[int]], window: int | None) -> list:
    model, target, tokens = load_drafter(Path(drafter)), load_target(Path(target_folder)), torch.tensor(text)
    run = target.model(tokens[None], output_hidden_states=True, use_cache=False)
    # As in llama.cpp, a drafter reads the mean of several residual streams.
    streams = (each.unflatten(2, (-1, run.last_hidden_state.shape[2])) for each in run.hidden_states[:-1])
    states = [*(each.mean(2) for each in streams), run.last_hidden_state]
    marks = {"block_size": draft_block, "fc": draft_eagle, "pre_projection": draft_assistant}
    draft = next((each for mark, each in marks.items() if hasattr(model, mark)), draft_mtp)
    proposals = []
    for n, k in asks:
        drafts, margins = zip(
            *draft(model, target, [s[:, :n] for s in states], tokens[: n + 1], k, window), strict=True
        )
        proposals.append((drafts, min(margins)))
    return proposals


JOBS: dict[str, Callable] = {
    "propose": propose,
    "drafter": lambda kind, variant, *folders: maker.make_drafter(kind, variant, *map(Path, folders), LLAMA_CPP),
    "assistant": lambda *folders: make_assistant(*map(Path, folders), LLAMA_CPP),
    "mtp": lambda *folders: maker.make_mtp(*map(Path, folders), LLAMA_CPP),
}

if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    select = modeling_qwen4_exp.select_topk_indices  # With this option, a tie between blocks goes to the first.
    modeling_qwen4_exp.select_topk_indices = functools.partial(select, deterministic=True)
    for order in sys.stdin:
        job, *arguments = json.loads(order)
        print(json.dumps(JOBS[job](*arguments)), file=replies, flush=True)
