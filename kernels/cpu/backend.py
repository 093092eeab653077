"""The kernel interface over the compiled CPU library.

Every operation gives a row the same bits in any batch and on any number of threads, so `invariant` changes no sum.
"""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref
from dataclasses import dataclass, replace

import torch
from torch import Tensor, float32, int32

from tandem.kernels import paged_cache
from tandem.kernels.blocks import Blocks
from tandem.kernels.cpu import library
from tandem.kernels.cpu.build import THIS_CPU, NoCompiler
from tandem.kernels.interface import (
    EXPERT_WIDTH_MULTIPLE,
    PAGE_TOKENS,
    SILU,
    WHOLE_PAST,
    Activation,
    Batch,
    Closing,
    DeltaHeads,
    DeltaState,
    Experts,
    Heads,
    Reach,
    Routes,
    SamplerState,
)
from tandem.kernels.plain import PlainKernels
from tandem.kernels.streaming import pieces

__all__ = ["CpuKernels", "CpuMatrix", "NoCompiler"]


@dataclass(frozen=True)
class CpuMatrix:
    """The bytes of each part, reordered into tiles (formats.h)."""

    parts: ctypes.Array[library.Part]
    data: tuple[Tensor, ...]  # what `parts` point to
    rows: int
    columns: int
    activation: Activation = SILU  # of a gated one


class CpuKernels(PlainKernels[CpuMatrix]):
    device = torch.device("cpu")
    activation_dtype = float32

    def __init__(self, threads: int, target: Sequence[str] = THIS_CPU) -> None:
        """`threads` counts the caller's. `target` is the compiler flags that choose the instructions."""
        if threads < 1:
            raise ValueError(f"CPU kernels need at least one thread, not {threads}.")
        self._library = library.load(tuple(target))
        self._pool = self._library.open_pool(threads)
        # At exit, a daemon thread may still be inside a kernel.
        weakref.finalize(self, self._library.close_pool, self._pool).atexit = False

    def matrix(self, parts: Sequence[Blocks]) -> CpuMatrix:
        widths = {part.columns for part in parts}
        if len(widths) != 1:
            raise ValueError(f"A matrix needs parts of one width, not {sorted(widths)}.")
        data = tuple(torch.empty(part.data.shape, dtype=torch.uint8) for part in parts)
        packed = (library.Part * len(parts))(*map(self._pack, parts, data))
        return CpuMatrix(packed, data, sum(part.rows for part in parts), widths.pop())

    def packed(self, matrix: CpuMatrix) -> Tensor:
        (data,) = matrix.data
        return data

    def matrix_over(self, packed: Tensor, like: Blocks) -> CpuMatrix:
        return CpuMatrix((library.Part * 1)(self._describe(like, packed)), (packed,), like.rows, like.columns)

    def _pack(self, part: Blocks, into: Tensor) -> library.Part:
        packed = self._describe(part, into)
        for top, raw in pieces(part):
            piece = self._describe(Blocks(part.format, raw), into[top : top + len(raw)])
            self._library.pack(self._pool, byref(piece), _address(raw, torch.uint8, *raw.shape))
        return packed

    def _describe(self, part: Blocks, packed: Tensor) -> library.Part:
        kind = self._library.find_format(part.format.name.encode())
        if kind is None:
            raise ValueError(f"The CPU kernels have no type {part.format.name}.")
        row_bytes = part.format.row_bytes(part.columns)
        address = _address(packed, torch.uint8, part.rows, row_bytes)
        return library.Part(kind, address, part.rows, part.columns, row_bytes, part.scale)

    def gated_matrix(self, gate: Blocks, up: Blocks, activation: Activation = SILU) -> CpuMatrix:
        return replace(self.matrix([gate, up]), activation=activation)

    def embed(self, table: CpuMatrix, tokens: Tensor, first: int) -> Tensor:
        (part,) = table.parts
        tokens = tokens.to(int32).contiguous()
        rows = tokens.shape[0]
        out = torch.empty(rows, table.columns, dtype=float32)
        self._library.embed(byref(part), _address(tokens, int32, rows), rows, first, out.data_ptr())
        return out

    def linear(self, x: Tensor, weight: CpuMatrix, invariant: bool) -> Tensor:
        rows = x.shape[0]
        out = torch.empty(rows, weight.rows, dtype=float32)
        inputs = _address(x, float32, rows, weight.columns)
        self._library.linear(self._pool, weight.parts, len(weight.parts), inputs, rows, out.data_ptr())
        return out

    def gated_linear(self, x: Tensor, weight: CpuMatrix, invariant: bool) -> Tensor:
        gate, up = weight.data
        rows, width = x.shape[0], gate.shape[0]
        if up.shape[0] != width:
            raise ValueError(f"The gate has {width} rows, but up has {up.shape[0]}.")
        out = torch.empty(rows, width, dtype=float32)
        inputs = _address(x, float32, rows, weight.columns)
        self._library.gated_linear(self._pool, weight.parts, inputs, rows, *weight.activation, out.data_ptr())
        return out

    def add_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        rows, width = residual.shape
        out = torch.empty_like(residual)
        self._library.add_norm(
            self._pool,
            _address(residual, float32, rows, width),
            _address(delta, float32, rows, width),
            _address(weight, float32, width),
            rows,
            width,
            epsilon,
            out.data_ptr(),
        )
        return out

    def close_and_norm(
        self, residual: Tensor, terms: Sequence[Tensor], closing: Closing, weights: Tensor, epsilon: float
    ) -> Tensor:
        (rows, width), stack = residual.shape, weights.shape[:-1]
        if len(terms) != (1 if closing.term_norms is None else 2):
            raise ValueError(f"Two terms go with their norms, and one without; these are {len(terms)}.")
        described = library.Closing(
            _address(closing.norm, float32, width),
            _address(closing.term_norms, float32, 2, width),
            _address(closing.scale, float32, 1),
        )
        out = torch.empty(*stack, rows, width, dtype=float32)
        self._library.close_and_norm(
            self._pool,
            *(_address(each, float32, rows, width) for each in (residual, terms[0], terms[-1])),
            byref(described),
            _address(weights, float32, *stack, width),
            *(stack.numel(), rows, width, epsilon, out.data_ptr()),
        )
        return out

    def rotate_and_store(self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        rows, width, size, pairs = qkv.shape[0], heads.width, heads.size, heads.frequencies.shape[0]
        if 2 * pairs > size:
            raise ValueError(f"A head of {size} has no room for {pairs} turned pairs.")
        described = library.Heads(
            _address(heads.frequencies, float32, pairs),
            _address(heads.bias, float32, width),
            _address(heads.query_norm, float32, size),
            _address(heads.key_norm, float32, size),
            heads.queries,
            pairs,
            heads.adjacent_pairs,
            heads.values != "plain",
            width,
            heads.magnitude,
            heads.epsilon,
        )
        out = torch.empty(rows, heads.queries * size, dtype=float32)
        inputs, pages = _address(qkv, float32, rows, width), _cache(cache, heads.keys, size)
        if not self._library.rotate_and_store(
            self._pool, inputs, byref(described), byref(pages), byref(_batch(batch, rows)), out.data_ptr()
        ):
            raise IndexError("A row's slot, position or page is outside the cache.")
        return out

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, scale: float, reach: Reach = WHOLE_PAST) -> Tensor:
        rows, width = queries.shape
        keys, size = cache.shape[2], paged_cache.head_size(cache)
        heads = width // size // keys * keys if keys else 0
        out = torch.empty_like(queries)
        inputs, pages = _address(queries, float32, rows, heads * size), _cache(cache, keys, size)
        if not self._library.attend(
            self._pool, inputs, heads, byref(pages), byref(_batch(batch, rows)), scale, *reach, out.data_ptr()
        ):
            raise IndexError("A span is outside the batch or the cache, or is not one sequence in order.")
        return out

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        out = torch.empty_like(x)
        inputs = (_address(each, float32, *x.shape) for each in (x, gates))
        self._library.gate(self._pool, *inputs, x.numel(), out.data_ptr())
        return out

    def delta_rule(self, projected: Tensor, heads: DeltaHeads, state: DeltaState, batch: Batch) -> Tensor:
        rows, slots, taps = projected.shape[0], state.matrices.shape[0], heads.convolution.shape[0]
        if heads.size % 32 or heads.values % heads.keys:
            raise ValueError(f"No delta rule for {heads.keys} key and {heads.values} value heads of {heads.size}.")
        sizes = heads.keys, heads.values, heads.size, taps
        described = library.DeltaHeads(
            _address(heads.convolution, float32, taps, heads.channels),
            _address(heads.rates, float32, heads.values),
            _address(heads.biases, float32, heads.values),
            _address(heads.norm, float32, heads.size),
            *sizes,
            heads.epsilon,
        )
        fields = zip(vars(state).values(), DeltaState.shapes(slots, state.longest, *sizes), strict=True)
        addresses = [_address(each, int32 if each is state.settled else float32, *shape) for each, shape in fields]
        held = library.DeltaState(*addresses, slots, state.longest, state.inputs.shape[1], state.keys.shape[1])
        out = torch.zeros(rows, heads.values * heads.size, dtype=float32)
        inputs, runs = _address(projected, float32, rows, heads.width), _batch(batch, rows)
        if not self._library.delta_rule(
            self._pool, inputs, byref(described), byref(held), byref(runs), batch.invariant, out.data_ptr()
        ):
            raise IndexError("A span is outside the batch or the state, or does not follow its slot's last run.")
        return out

    def route(self, logits: Tensor, chosen: int, positions: Tensor) -> Routes:
        rows, experts = logits.shape
        if not 0 < chosen <= experts:
            raise ValueError(f"A row cannot choose {chosen} of {experts} experts.")
        routes = Routes(torch.empty(rows, chosen, dtype=int32), torch.empty(rows, chosen, dtype=float32))
        inputs = _address(logits, float32, rows, experts), _address(positions, int32, rows)
        self._library.route(self._pool, *inputs, rows, experts, chosen, *(each.data_ptr() for each in routes))
        return routes

    def mix_experts(self, x: Tensor, routes: Routes, experts: Experts[CpuMatrix], invariant: bool) -> Tensor:
        (rows, chosen), width = routes.choices.shape, experts.gate.columns
        out = torch.empty(rows, width, dtype=float32)
        self._library.mix_experts(
            self._pool,
            byref(_experts(experts)),
            _address(x, float32, rows, width),
            _address(routes.choices, int32, rows, chosen),
            _address(routes.weights, float32, rows, chosen),
            rows,
            chosen,
            out.data_ptr(),
        )
        return out

    def add_gated(self, total: Tensor, term: Tensor, x: Tensor, gate: Tensor) -> None:
        rows, width = total.shape
        inputs = (_address(each, float32, rows, width) for each in (total, term, x))
        self._library.add_gated(self._pool, *inputs, _address(gate, float32, width), rows, width)

    def penalise(self, logits: Tensor, first: int, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
        out = logits.clone(memory_format=torch.contiguous_format)
        if not self._library.penalise_rows(*_sampled_rows(out, slots, positions, state), first):
            raise IndexError("A row's slot is outside the sampler's state.")
        return out

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
        logits, out = logits.contiguous(), torch.empty(len(logits), dtype=int32)
        if not self._library.sample(self._pool, *_sampled_rows(logits, slots, positions, state), out.data_ptr()):
            raise IndexError("A row has no logits, or its slot is outside the sampler's state.")
        return out


def _sampled_rows(logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState) -> tuple[int | None, ...]:
    (rows, size), (slot_count, history_length) = logits.shape, state.history.shape
    return (
        *(_address(logits, float32, rows, size), rows, size),
        *(_address(each, int32, rows) for each in (slots, positions)),
        _address(state.reals, float32, slot_count, 6),
        _address(state.integers, int32, slot_count, 7),
        *(_address(state.history, int32, slot_count, history_length), slot_count, history_length),
    )


def _address(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int | None:
    """The library trusts its pointers, so each is checked here."""
    if tensor is None:
        return None
    if tensor.dtype is dtype and tensor.shape == shape and tensor.is_contiguous() and tensor.is_cpu:
        return tensor.data_ptr()
    raise ValueError(
        f"Expected a contiguous CPU tensor of {dtype} {list(shape)}, "
        f"not {tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}."
    )


def _cache(cache: Tensor, keys: int, size: int) -> library.Cache:
    pages, kind = cache.shape[0], paged_cache.type_of(cache)
    entry_bytes = kind.entry_bytes(size)
    address = _address(cache, kind.dtype, pages, 2, keys, PAGE_TOKENS, entry_bytes // kind.dtype.itemsize)
    return library.Cache(address, pages, keys, size, kind.bits, entry_bytes)


def _experts(experts: Experts[CpuMatrix]) -> library.Experts:
    held, width, inner = len(experts.held), experts.gate.columns, experts.down.columns
    fields: list[int | None] = []
    for matrix, scales, rows, columns in (
        (experts.gate, experts.gate_scales, inner, width),
        (experts.up, experts.up_scales, inner, width),
        (experts.down, experts.down_scales, width, inner),
    ):
        if (len(matrix.parts), matrix.rows, matrix.columns) != (
            1,
            held * rows,
            columns,
        ) or rows % EXPERT_WIDTH_MULTIPLE:
            raise ValueError(f"A matrix of {matrix.rows} by {matrix.columns} is not {held} experts in whole tiles.")
        fields += ctypes.addressof(matrix.parts), _address(scales, float32, held)
    return library.Experts(*fields, experts.held.start, held, *experts.activation)


def _batch(batch: Batch, rows: int) -> library.Batch:
    spans, (slots, pages) = batch.spans.shape[0], batch.page_table.shape
    return library.Batch(
        _address(batch.positions, int32, rows),
        _address(batch.slots, int32, rows),
        _address(batch.spans, int32, spans, 2),
        _address(batch.page_table, int32, slots, pages),
        rows,
        spans,
        slots,
        pages,
    )
