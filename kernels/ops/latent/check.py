"""Compares a backend's latent attention with the reference."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.batch import PAGE_TOKENS, Batch, to_device
from tandem.kernels.ops.check import KernelError, make_batch, require_close, require_invariant
from tandem.kernels.ops.latent.interface import Compressor, LatentOps, LatentParams, LatentState
from tandem.kernels.ops.latent.reference import ReferenceLatent

_REFERENCE = ReferenceLatent()
_HEADS, _GROUPS, _WINDOW, _SELECTED = 18, 3, 9, 270  # A token that selects then has more steps than there are splits.
_SLOTS, _DRAFTED = 3, 4


class LatentSizes(NamedTuple):
    """The sizes that the kernels are compiled for."""

    rank: int
    size: int
    ratio: int = 0
    index_heads: int = 0
    index_size: int = 0
    causal: bool = True


class _Results(NamedTuple):
    for_queries: Tensor
    entries: Tensor
    attended: Tensor  # [tokens, groups, width]
    selected: Tensor | None
    state: LatentState


def check_latent(kernels: LatentOps, sizes: LatentSizes, far: int = 20 * 128) -> None:
    """Run spans that begin a sequence, cross the first selection, and complete a group of 128 that ends at `far`.

    The last prefill span is longer than its ring buffers, except for the input ring at a ratio of 128.
    """
    latent, pages = _random_latent(sizes), far // PAGE_TOKENS + 1
    table = torch.randperm(_SLOTS * pages, dtype=torch.int32).view(_SLOTS, pages)
    state, selecting = _random_state(latent, _SLOTS * pages), 4 * (_SELECTED + 1) - 1
    for invariant, spans in (
        (False, [(1, 0, 5), (0, far - 3, _WINDOW + _DRAFTED + 2)]),
        (True, [(2, selecting - 1, 2), (1, 3, 1), (0, far - 2, 3)]),
    ):
        batch, tokens = make_batch(spans, table, invariant), sum(count for _, _, count in spans)
        projected = torch.randn(tokens + 1, sum(latent.sections))
        queries = 3 * torch.randn(tokens + 1, _HEADS * sizes.size + sizes.index_heads * sizes.index_size)
        projected[tokens] = queries[tokens] = torch.nan
        expected = _run(_REFERENCE, projected, queries, latent, state, batch, None)
        ours = _run(kernels, projected, queries, latent, state, batch, expected.selected)
        for what, own, theirs in zip(("query input", "entry", "result"), ours[:3], expected[:3], strict=True):
            require_close(f"latent attention's {what}", own[:tokens], theirs[:tokens])
        for before, own, theirs in zip(*map(_tensors, (state, ours.state, expected.state)), strict=True):
            if (written := (own.cpu() != before) | (theirs != before)).any():
                require_close("latent attention's KV cache", own.cpu()[written], theirs[written])
        if ours.selected is not None and expected.selected is not None:
            selects = batch.positions >= selecting
            _check_selection(ours.selected.cpu()[selects], expected.selected[selects])
    if latent.causal:  # The last token must give the same bits alone, once the tokens before it are stored.
        last = slice(tokens - 1, tokens + 1)
        given = None if expected.selected is None else expected.selected[last]
        batch, kept = make_batch([(0, far, 1)], table, True), _copy(ours.state, torch.device("cpu"))
        alone = _run(kernels, projected[last], queries[last], latent, kept, batch, given)
        require_invariant("latent attention", alone.attended[0], ours.attended[tokens - 1])
        if alone.selected is not None and ours.selected is not None:
            require_invariant("the indexer's selection", alone.selected[0], ours.selected[tokens - 1])


def _check_selection(ours: Tensor, expected: Tensor) -> None:
    """Allow one different entry for each token, because float16 may break a near tie the other way."""
    for own, theirs in zip(ours, expected, strict=True):
        if (own.diff() <= 0).any() or (~torch.isin(own, theirs)).sum() > 1:
            raise KernelError("the indexer selects other entries than the reference")


def _run(
    on: LatentOps, x: Tensor, q: Tensor, latent: LatentParams, state: LatentState, batch: Batch, given: Tensor | None
) -> _Results:
    """Run every operation on a copy of the state. Attention uses the `given` selection, if there is one."""
    device = on.device
    x, q, state, batch = x.to(device), q.to(device), _copy(state, device), to_device(batch, device)
    compressors = tuple(to_device(each, device) for each in latent.compressors)
    latent = replace(to_device(latent, device), compressors=compressors)
    for_queries, entries = on.store_latent(x, latent, state, batch)
    selected = on.index_top_k(q, x, latent, state, batch) if latent.index_topk else None
    used = selected if given is None else given.to(device)
    result = on.latent_attention(q, entries, used, latent, state, batch)
    if not latent.causal:
        on.store_window(entries, state, batch)
    return _Results(for_queries, entries, result.transpose(0, 1), selected, state)


def _random_latent(sizes: LatentSizes) -> LatentParams:
    copies = 2 if sizes.index_heads else 1
    pooled = [size for size in (sizes.size, sizes.index_size) if size and sizes.ratio]
    norms = torch.rand(sizes.rank) + 0.5, torch.rand(sizes.size) + 0.5
    sinks, inv_freq = 3 * torch.randn(_HEADS), torch.rand(11)
    compressors = tuple(Compressor(torch.randn(sizes.ratio, copies * size), torch.rand(size) + 0.5) for size in pooled)
    indexer = sizes.index_heads, _SELECTED if sizes.index_heads else 0
    return LatentParams(*norms, sinks, inv_freq, _GROUPS, _WINDOW, 0.1, compressors, *indexer, sizes.causal)


def _random_state(latent: LatentParams, pages: int) -> LatentState:
    span = max((each.span for each in latent.compressors), default=0)
    window = torch.randn(_SLOTS, _WINDOW + _DRAFTED, latent.size).half()
    inputs = torch.randn(_SLOTS, span + _DRAFTED, latent.sections[2])
    pooled = (torch.randn(pages, -(-PAGE_TOKENS // each.ratio), len(each.norm)).half() for each in latent.compressors)
    return LatentState(window, inputs, tuple(pooled))


def _tensors(state: LatentState) -> tuple[Tensor, ...]:
    return state.window, state.inputs, *state.pooled


def _copy(state: LatentState, device: torch.device) -> LatentState:
    window, inputs, *pooled = (each.to(device, copy=True) for each in _tensors(state))
    return LatentState(window, inputs, tuple(pooled))
