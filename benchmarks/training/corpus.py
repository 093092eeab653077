"""The target's own continuations, with the states that a drafter taps.

transformers' `generate` copies its cache and waits for the host at every token, which rules out thousands of sequences
at once. Here all advance in step from position 0, each reading its prompt while that lasts, so none needs a mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import LlamaForCausalLM

from training.network import centred, rotate, top_k

_DRAW_EVERY = 24  # An occasional drawn token keeps like prompts from giving the same text.
_LIKELY, _TEMPERATURE = 8, 0.5  # The runners-up teach more than the choice alone; sharpened, since it is greedy.


@dataclass(frozen=True)
class Corpus:
    tokens: Tensor  # [sequences, length]
    greedy: Tensor  # whether a token is the target's first choice, in an answer that had not ended
    features: Tensor  # [sequences, length, taps x width]: the residual stream entering each tapped layer
    likely: Tensor  # [sequences, length, a few]: the target's best candidates for each token
    chances: Tensor  # theirs, which add up to 1

    @classmethod
    def empty(cls, sequences: int, length: int, width: int, like: Tensor) -> "Corpus":
        tokens = like.new_zeros(sequences, length, dtype=torch.long)
        likely = tokens.new_zeros(sequences, length, _LIKELY)
        return cls(tokens, tokens.bool(), like.new_empty(sequences, length, width), likely, likely.to(like.dtype))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | Tensor) -> "Corpus":
        return Corpus(self.tokens[rows], self.greedy[rows], self.features[rows], self.likely[rows], self.chances[rows])


@torch.no_grad()
def generate(
    target: LlamaForCausalLM, prompts: Sequence[list[int]], taps: Sequence[int], end: int, out: Corpus
) -> None:
    """Fills `out`, which has a row for each prompt."""
    config, model, (count, length) = target.config, target.model, out.tokens.shape
    given = torch.tensor([(prompt + [-1] * length)[:length] for prompt in prompts], device=target.device)
    groups, head = config.num_key_value_heads, config.head_dim
    cache = out.features.new_empty(len(model.layers), 2, count, groups, length, head)
    cos, sin = (each[0] for each in model.rotary_emb(cache, torch.arange(length, device=target.device)[None]))
    features, ended = out.features.unflatten(-1, (len(taps), -1)), torch.zeros_like(out.greedy[:, 0])
    output_head = centred(target.lm_head.weight)

    def normed(residual: Tensor, norm: torch.nn.Module) -> Tensor:
        return F.rms_norm(residual.to(target.dtype), norm.weight.shape, norm.weight, config.rms_norm_eps)

    out.tokens[:, 0] = given[:, 0]
    for at in range(length):
        residual = model.embed_tokens(out.tokens[:, at]).float()
        for index, (layer, (keys, values)) in enumerate(zip(model.layers, cache, strict=True)):
            if index in taps:
                features[:, at, taps.index(index)] = residual
            x, attention = normed(residual, layer.input_layernorm), layer.self_attn
            keys[:, :, at] = rotate(attention.k_proj(x).view(count, groups, head), cos[at], sin[at])
            values[:, :, at] = attention.v_proj(x).view(count, groups, head)
            # The heads that share a key head stand in for a run of queries.
            queries = rotate(attention.q_proj(x).view(count, groups, -1, head), cos[at], sin[at])
            mixed = F.scaled_dot_product_attention(queries, keys[:, :, : at + 1], values[:, :, : at + 1])
            residual += attention.o_proj(mixed.reshape(count, -1))
            residual += layer.mlp(normed(residual, layer.post_attention_layernorm))
        if at + 1 < length:
            logits = F.linear(normed(residual, model.norm), output_head)
            highest, likely = top_k(logits, _LIKELY)
            out.likely[:, at + 1], out.chances[:, at + 1] = likely, (highest.float() / _TEMPERATURE).softmax(-1)
            best, answering, drawing = likely[:, 0], given[:, at + 1] < 0, slice(at % _DRAW_EVERY, None, _DRAW_EVERY)
            chosen, scores = best.clone(), logits[drawing].float()
            chosen[drawing] = (scores - torch.empty_like(scores).exponential_().log()).argmax(-1)
            out.tokens[:, at + 1] = torch.where(answering, chosen, given[:, at + 1])
            out.greedy[:, at + 1] = answering & ~ended & (chosen == best)
            ended |= answering & (chosen == end)
