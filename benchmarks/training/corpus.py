"""The target's own continuations, with the hidden states that a drafter reads.

transformers' `generate` copies its cache and waits for the host at every token, which rules out thousands of sequences
at once. Here all sequences advance together from position 0, each first through its prompt, so none needs a mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import LlamaForCausalLM

from training.network import apply_rope, centred, top_k

_SAMPLE_EVERY = 24  # An occasional sampled token keeps similar prompts from giving the same text.
# The top tokens teach more than the best one alone. Their distribution is sharpened, because decoding is greedy.
_TOP_K, _TEMPERATURE = 8, 0.5


@dataclass(frozen=True)
class Corpus:
    tokens: Tensor  # [sequences, length]
    greedy: Tensor  # It is true where a token is the target's first choice and the answer has not ended.
    aux_states: Tensor  # [sequences, length, aux layers x hidden_size]: the residual entering each aux layer
    top_tokens: Tensor  # [sequences, length, top k]: the target's best candidates for each token
    top_probs: Tensor  # These are the candidates' probabilities, which add up to 1.

    @classmethod
    def empty(cls, sequences: int, length: int, hidden_size: int, like: Tensor) -> "Corpus":
        tokens = like.new_zeros(sequences, length, dtype=torch.long)
        top_tokens = tokens.new_zeros(sequences, length, _TOP_K)
        return cls(
            tokens, tokens.bool(), like.new_empty(sequences, length, hidden_size), top_tokens, top_tokens.to(like.dtype)
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | Tensor) -> "Corpus":
        return Corpus(
            self.tokens[rows], self.greedy[rows], self.aux_states[rows], self.top_tokens[rows], self.top_probs[rows]
        )


@torch.no_grad()
def generate(
    target: LlamaForCausalLM, prompts: Sequence[list[int]], aux_layers: Sequence[int], end: int, out: Corpus
) -> None:
    """Generate the answers into `out`, which has a row for each prompt."""
    config, model, (count, length) = target.config, target.model, out.tokens.shape
    given = torch.tensor([(prompt + [-1] * length)[:length] for prompt in prompts], device=target.device)
    groups, head = config.num_key_value_heads, config.head_dim
    cache = out.aux_states.new_empty(len(model.layers), 2, count, groups, length, head)
    cos, sin = (each[0] for each in model.rotary_emb(cache, torch.arange(length, device=target.device)[None]))
    aux_states, ended = out.aux_states.unflatten(-1, (len(aux_layers), -1)), torch.zeros_like(out.greedy[:, 0])
    output_head = centred(target.lm_head.weight)

    def normed(residual: Tensor, norm: torch.nn.Module) -> Tensor:
        return F.rms_norm(residual.to(target.dtype), norm.weight.shape, norm.weight, config.rms_norm_eps)

    out.tokens[:, 0] = given[:, 0]
    for position in range(length):
        residual = model.embed_tokens(out.tokens[:, position]).float()
        for index, (layer, (keys, values)) in enumerate(zip(model.layers, cache, strict=True)):
            if index in aux_layers:
                aux_states[:, position, aux_layers.index(index)] = residual
            x, attention = normed(residual, layer.input_layernorm), layer.self_attn
            keys[:, :, position] = apply_rope(
                attention.k_proj(x).view(count, groups, head), cos[position], sin[position]
            )
            values[:, :, position] = attention.v_proj(x).view(count, groups, head)
            # The heads that share a KV head are treated as a sequence of queries.
            queries = apply_rope(attention.q_proj(x).view(count, groups, -1, head), cos[position], sin[position])
            mixed = F.scaled_dot_product_attention(queries, keys[:, :, : position + 1], values[:, :, : position + 1])
            residual += attention.o_proj(mixed.reshape(count, -1))
            residual += layer.mlp(normed(residual, layer.post_attention_layernorm))
        if position + 1 < length:
            logits = F.linear(normed(residual, model.norm), output_head)
            highest, top_tokens = top_k(logits, _TOP_K)
            out.top_tokens[:, position + 1], out.top_probs[:, position + 1] = (
                top_tokens,
                (highest.float() / _TEMPERATURE).softmax(-1),
            )
            best, answering, sampled = (
                top_tokens[:, 0],
                given[:, position + 1] < 0,
                slice(position % _SAMPLE_EVERY, None, _SAMPLE_EVERY),
            )
            chosen, scores = best.clone(), logits[sampled].float()
            chosen[sampled] = (scores - torch.empty_like(scores).exponential_().log()).argmax(-1)
            out.tokens[:, position + 1] = torch.where(answering, chosen, given[:, position + 1])
            out.greedy[:, position + 1] = answering & ~ended & (chosen == best)
            ended |= answering & (chosen == end)
