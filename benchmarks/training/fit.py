"""Trains a drafter on a corpus until a deadline."""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from training.corpus import Corpus
from training.network import Network

_RATE, _WARM_UP_STEPS = 2e-3, 60
_REPORT_SECONDS, _SAVE_SECONDS = 5, 25
_DECAY_POSITIONS = 4  # A late draft position matters less, because it counts only if all earlier ones were right.


class Score(NamedTuple):
    loss: Tensor
    # This is the mean accepted length at random starts. A server's drafts start after mistakes, so its mean is lower.
    length: Tensor


def score(drafter: Network, batch: Corpus, num_starts: int, windows: Tensor) -> Score:
    rows = torch.arange(drafter.drafts, device=batch.tokens.device)
    usable = batch.greedy[:, 1 : batch.greedy.shape[1] - drafter.drafts + 1]
    starts = (torch.rand_like(usable, dtype=torch.float32) + usable).topk(num_starts).indices
    sequences, places = torch.arange(len(batch), device=rows.device)[:, None, None], starts[..., None] + rows + 1
    wanted, counted = batch.tokens[sequences, places], batch.greedy[sequences, places].long().cumprod(-1)

    hidden = drafter.hidden(batch.tokens, batch.aux_states, starts, windows)
    logits = drafter.logits(hidden)
    candidates, scores = drafter.select(hidden, logits, batch.tokens[sequences, places - 1])
    hits = candidates == wanted[..., None]
    top_logprobs = logits.log_softmax(-1).gather(-1, batch.top_tokens[sequences, places]).float()
    losses = -(top_logprobs * batch.top_probs[sequences, places]).sum(-1) - (scores.log_softmax(-1) * hits).sum(-1)
    weights = counted * torch.exp(-rows / _DECAY_POSITIONS)
    right = hits.gather(-1, scores.argmax(-1, keepdim=True))[..., 0] * counted
    accepted = right.cumprod(-1).sum() / counted[..., 0].sum().clamp(min=1)
    return Score((losses * weights).sum() / weights.sum().clamp(min=1), 1 + accepted)


def fit(
    drafter: Network,
    corpus: Corpus,
    unseen: Corpus,
    sequences: int,
    starts: int,
    seconds: float,
    save: Callable[[], None],
) -> None:
    """Train for `seconds`. The learning rate falls with the time left, and only the reports wait for the device."""
    weights, device, window = drafter.weights, corpus.tokens.device, drafter.window
    codebooks = {name for name in weights if name.endswith("cessor.weight")}
    matrices = {name for name, weight in weights.items() if weight.ndim == 2} - codebooks
    groups = [(matrices, _RATE, 0.1), (codebooks, 3 * _RATE, 0.0), (weights.keys() - matrices - codebooks, _RATE, 0.0)]
    optimiser = torch.optim.AdamW(
        [
            {"params": [weights[name] for name in sorted(names)], "peak": rate, "weight_decay": decay}
            for names, rate, decay in groups
            if names
        ],
        betas=(0.9, 0.95),
        fused=True,
    )
    start = reported = saved = time.monotonic()
    for step in itertools.count(1):
        left = max(0.0, 1 - (time.monotonic() - start) / seconds)
        for group in optimiser.param_groups:
            group["lr"] = group["peak"] * min(step / _WARM_UP_STEPS, 1, 1.5 * left)
        # In a long text the beginning is outside the window, so the drafter must not learn to rely on it.
        windows = torch.randint(window // 4, 3 * window // 2, (sequences,), device=device).clamp(max=window)
        seen = score(drafter, corpus[torch.randint(len(corpus), (sequences,), device=device)], starts, windows)
        optimiser.zero_grad()
        seen.loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimiser.step()
        if step == 1 or time.monotonic() - reported > _REPORT_SECONDS or not left:
            if not seen.loss.isfinite():
                raise FloatingPointError(f"the loss is {seen.loss.item()} at step {step}")
            with torch.no_grad():
                held_out = score(drafter, unseen, starts, torch.full((len(unseen),), window, device=device))
            print(
                f"step {step}, {time.monotonic() - start:.0f} s: loss {seen.loss.item():.2f}, "
                f"length {seen.length:.2f}; on unseen subjects {held_out.loss:.2f} and {held_out.length:.2f}",
                flush=True,
            )
            reported = time.monotonic()
            if reported - saved > _SAVE_SECONDS or not left:
                save()
                saved = reported
        if not left:
            return
