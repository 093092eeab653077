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
        expected = _run(_REFERENCE, projected, queries, latent, state, batch)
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
    on: LatentOps,
    projected: Tensor,
    queries: Tensor,
    latent: LatentParams,
    state: LatentState,
    batch: Batch,
    attended: Tensor | None = None,
) -> _Results:
    """Run every operation on a copy of the state. If `attended` is given, attention uses it as the selection."""
    device = on.device
    projected, queries = projected.to(device), queries.to(device)
    state, batch = _copy(state, device), to_device(batch, device)
    compressors = tuple(to_device(each, device) for each in latent.compressors)
    latent = replace(to_device(latent, device), compressors=compressors)
    for_queries, entries = on.store_latent(projected, latent, state, batch)
    selected = on.index_top_k(queries, projected, latent, state, batch) if latent.index_topk else None
    used = selected if attended is None else attended.to(device)
    result = on.latent_attention(queries, entries, used, latent, state, batch)
    if not latent.causal:
        on.store_window(entries, state, batch)
    return _Results(for_queries, entries, result.transpose(0, 1), selected, state)


def _random_latent(sizes: LatentSizes) -> LatentParams:
    copies = 2 if sizes.index_heads else 1
    pooled = [size for size in (sizes.size, sizes.index_size) if size and sizes.ratio]
    return LatentParams(
        query_norm=torch.rand(sizes.rank) + 0.5,
        norm=torch.rand(sizes.size) + 0.5,
        sinks=3 * torch.randn(_HEADS),
        inv_freq=torch.rand(11),
        groups=_GROUPS,
        window=_WINDOW,
        epsilon=0.1,
        compressors=tuple(
            Compressor(torch.randn(sizes.ratio, copies * size), torch.rand(size) + 0.5) for size in pooled
        ),
        index_heads=sizes.index_heads,
        index_topk=_SELECTED if sizes.index_heads else 0,
        causal=sizes.causal,
    )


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
