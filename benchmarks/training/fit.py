"""Trains a DFlash2 drafter on a corpus until a deadline."""

import itertools
import time
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from training.corpus import Corpus
from training.dflash2 import DFlash2

_RATE, _WARM_UP_STEPS, _REPORT_EVERY = 2e-3, 60, 200
_DECAY_ROWS = 4  # A late row matters less: it counts only if all before it were right.


class Score(NamedTuple):
    loss: Tensor
    length: Tensor  # accepted, plus one, at random anchors; a server's anchors follow mistakes, so its figure is lower


def score(drafter: DFlash2, batch: Corpus, anchor_count: int) -> Score:
    block, rows = drafter.sizes.block, torch.arange(drafter.sizes.block, device=batch.tokens.device)
    usable = batch.greedy[:, 1 : batch.greedy.shape[1] - block + 2]
    anchors = (torch.rand_like(usable, dtype=torch.float32) + usable).topk(anchor_count).indices
    places = (anchors[..., None] + rows).flatten(1)
    tokens, greedy = (each.gather(1, places).unflatten(1, (-1, block)) for each in (batch.tokens, batch.greedy))
    wanted, counted = tokens[..., 1:], greedy[..., 1:].cumprod(-1)

    hidden = drafter.hidden(batch.tokens, batch.features, anchors)
    logits = drafter.logits(hidden)
    candidates, scores = drafter.select(hidden, logits, tokens[..., :-1])
    hits = candidates == wanted[..., None]
    losses = F.cross_entropy(logits.flatten(0, 2), wanted.flatten(), reduction="none").view_as(wanted)
    losses = losses - (scores.log_softmax(-1) * hits).sum(-1)
    weights = counted * torch.exp(-rows[:-1] / _DECAY_ROWS)
    right = hits.gather(-1, scores.argmax(-1, keepdim=True))[..., 0] * counted
    accepted = right.cumprod(-1).sum() / counted[..., 0].sum().clamp(min=1)
    return Score((losses * weights).sum() / weights.sum().clamp(min=1), 1 + accepted)


def fit(drafter: DFlash2, corpus: Corpus, unseen: Corpus, sequences: int, anchors: int, seconds: float) -> None:
    """The learning rate falls with the time left. Only a report waits for the device."""
    weights = drafter.weights
    codebooks = {name for name in weights if name.endswith("cessor.weight")}
    matrices = {name for name, weight in weights.items() if weight.ndim == 2} - codebooks
    groups = [(matrices, _RATE, 0.1), (codebooks, 3 * _RATE, 0.0), (weights.keys() - matrices - codebooks, _RATE, 0.0)]
    optimiser = torch.optim.AdamW(
        [
            {"params": [weights[name] for name in sorted(names)], "peak": rate, "weight_decay": decay}
            for names, rate, decay in groups
        ],
        betas=(0.9, 0.95),
        fused=True,
    )
    start = time.monotonic()
    for step in itertools.count(1):
        left = max(0.0, 1 - (time.monotonic() - start) / seconds)
        for group in optimiser.param_groups:
            group["lr"] = group["peak"] * min(step / _WARM_UP_STEPS, 1, 1.5 * left)
        seen = score(drafter, corpus[torch.randint(len(corpus), (sequences,), device=corpus.tokens.device)], anchors)
        optimiser.zero_grad()
        seen.loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimiser.step()
        if step % _REPORT_EVERY == 0 or not left:
            if not seen.loss.isfinite():
                raise FloatingPointError(f"the loss is {seen.loss.item()} at step {step}")
            with torch.no_grad():
                held_out = score(drafter, unseen, anchors)
            print(
                f"step {step}, {time.monotonic() - start:.0f} s: loss {seen.loss:.2f}, length {seen.length:.2f}; "
                f"on unseen subjects {held_out.loss:.2f} and {held_out.length:.2f}",
                flush=True,
            )
        if not left:
            return
