"""Compares a device's kernels with the reference, on small random inputs of awkward sizes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tandem.kernels import paged_cache
from tandem.kernels.blocks import FLOATS, Blocks
from tandem.kernels.formats import FORMATS
from tandem.kernels.interface import (
    PAGE_TOKENS,
    WHOLE_PAST,
    Batch,
    DeltaHeads,
    DeltaState,
    Heads,
    Kernels,
    Reach,
    SamplerState,
    Values,
    moved,
)
from tandem.kernels.reference import ReferenceKernels

_TOLERANCE = 3e-3  # relative; half-precision operands give a fifth of this
_INT8_TOLERANCE = 3e-2  # Rounding both operands gives 1e-2, and a gate raises that by half.
_REFERENCE = ReferenceKernels()


class KernelError(RuntimeError):
    """A kernel gave a wrong result."""


class Check(NamedTuple):
    """One of the functions below, and the sizes that a model calls for."""

    function: Callable[..., None]
    arguments: tuple = ()

    def run(self, kernels: Kernels[Any]) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.function(kernels, *self.arguments)


def check_products(kernels: Kernels[Any], name: str) -> None:
    columns = {256: 2304, 64: 1088}.get(FORMATS[name].block, 1120)
    gate, up = _random_blocks(name, 24, columns), _random_blocks(name, 24, columns)
    x = (torch.randn(65, columns) / gate.dequantise().norm(dim=1).mean()).to(kernels.activation_dtype)
    on_device, weight, both = x.to(kernels.device), kernels.matrix([gate]), kernels.gated_matrix(gate, up)
    expected = _REFERENCE.linear(x.float(), (gate,), False)
    few = kernels.linear(on_device[:7], weight, True)
    _close(f"a {name} product", few, expected[:7])
    _same(f"a {name} product", kernels.linear(on_device[5:6], weight, True), few[5:6])
    _close(f"a {name} product in prefill", kernels.linear(on_device, weight, False), expected)
    expected = _REFERENCE.gated_linear(x.float(), (gate, up), False)
    _close(f"a gated {name} product", kernels.gated_linear(on_device[:11], both, True), expected[:11])
    _close(f"a gated {name} product in prefill", kernels.gated_linear(on_device, both, False), expected)
    tokens = torch.tensor([3, 100, 109, 123, 124], dtype=torch.int32)
    embedded = kernels.embed(weight, tokens.to(kernels.device), 100)
    _close(f"a {name} embedding", embedded, _REFERENCE.embed((gate,), tokens, 100))


def check_int8_products(kernels: Kernels[Any], name: str) -> None:
    """The sizes are just above those that keep 16-bit operands."""
    gate, up = _random_blocks(name, 520, 512), _random_blocks(name, 520, 512)
    x = (torch.randn(257, 512) / gate.dequantise().norm(dim=1).mean()).to(kernels.activation_dtype)
    ours = kernels.linear(x.to(kernels.device), kernels.matrix([gate, up]), False)
    _close(f"an int8 {name} matmul", ours, _REFERENCE.linear(x.float(), (gate, up), False), _INT8_TOLERANCE)
    ours = kernels.gated_linear(x.to(kernels.device), kernels.gated_matrix(gate, up), False)
    _close(f"a gated int8 {name} matmul", ours, _REFERENCE.gated_linear(x.float(), (gate, up), False), _INT8_TOLERANCE)


def check_norm(kernels: Kernels[Any], width: int = 1120) -> None:
    residual, delta, weight = torch.randn(3, width), torch.randn(3, width), torch.randn(width)
    ours = residual.to(kernels.device, copy=True)
    normed = kernels.add_norm(ours, delta.to(kernels.device), weight.to(kernels.device), 0.1)
    _close("the norm", normed, _REFERENCE.add_norm(residual, delta, weight, 0.1))
    _close("the residual", ours, residual)
    taps = ours.new_zeros(3, 2, width, dtype=kernels.activation_dtype)
    kernels.tap(ours, 0.25, taps[:, 1])
    _close("a tap", taps, torch.stack([0 * residual, residual / 4], 1))


def check_attention(
    kernels: Kernels[Any],
    size: int = 128,
    adjacent_pairs: bool = False,
    cache_type: str = "f16",
    reach: Reach = WHOLE_PAST,
    values: Values = "plain",
    group: int = 3,
    start: int = 2110,
) -> None:
    """Two sequences, one of them new, through prefill and then through verification with padding."""
    keys, pages = 2, start // PAGE_TOKENS + 2
    bias, norms = torch.randn((group + 2) * keys * size), torch.randn(2, size)
    heads = Heads(group * keys, keys, size, 0.7 ** torch.arange(size * 3 // 8), adjacent_pairs, 1.1, bias, *norms)
    heads = replace(heads, values=values)
    heads = replace(heads, bias=bias[: heads.width])
    page_table = torch.randperm(2 * pages, dtype=torch.int32).view(2, pages)
    cache = paged_cache.CACHE_TYPES[cache_type].zeros(2 * pages, keys, size, _REFERENCE.device)
    places = torch.arange(2 * pages * PAGE_TOKENS)
    paged_cache.write(cache, places // PAGE_TOKENS, places % PAGE_TOKENS, torch.randn(len(places), 2, keys, size))
    our_cache, our_heads = cache.to(kernels.device, copy=True), moved(heads, kernels.device)

    def ours(qkv: Tensor, batch: Batch) -> Tensor:
        batch = moved(batch, kernels.device)
        queries = kernels.rotate_and_store(qkv.to(kernels.device), our_heads, our_cache, batch)
        return kernels.attend(queries, our_cache, batch, size**-0.5, reach)

    for invariant, counts in ((False, (3, 30)), (True, (7, 2))):
        batch = _batch([(1, start, counts[0]), (0, reach.first, counts[1])], page_table, invariant)
        qkv, real = torch.randn(len(batch.slots), heads.width), slice(sum(counts))
        queries = _REFERENCE.rotate_and_store(qkv, heads, cache, batch)
        attended = ours(qkv, batch)
        _close("the cache", paged_cache.read(our_cache.cpu()), paged_cache.read(cache))
        cache.copy_(our_cache)  # A value on the edge between two codes may have gone either way.
        _close("attention", attended[real], _REFERENCE.attend(queries, cache, batch, size**-0.5, reach)[real])
    for row in (1, 6) if reach.causal else ():
        _same("attention", ours(qkv[[row, row]], _batch([(1, start + row, 1)], page_table, True))[0], attended[row])


def check_gate(kernels: Kernels[Any]) -> None:
    x, gates = torch.randn(3, 336).to(kernels.activation_dtype), 4 * torch.randn(3, 336)
    gates[0, :2] = torch.tensor([-200, 200])
    _close("the gate", kernels.gate(x.to(kernels.device), gates.to(kernels.device)), _REFERENCE.gate(x.float(), gates))


def check_delta_rule(
    kernels: Kernels[Any], size: int = 128, keys: int = 2, values: int = 4, longest: int = 4, prompt: int = 34
) -> None:
    """Two slots through prefill, drafts of which some, all or none are accepted, and a new sequence."""
    channels = (2 * keys + values) * size
    rates, biases = -torch.empty(values).uniform_(-3, 1).exp(), torch.randn(values)
    heads = DeltaHeads(keys, values, size, torch.randn(4, channels) / 2, rates, biases, torch.randn(size))
    our_heads, no_pages = moved(heads, kernels.device), torch.zeros(2, 0, dtype=torch.int32)
    state, our_state, plain_state = (DeltaState.zeros(each, 2, longest) for each in (heads, our_heads, our_heads))

    def ours(projected: Tensor, batch: Batch, state: DeltaState) -> Tensor:
        return kernels.delta_rule(projected.to(kernels.device), our_heads, state, moved(batch, kernels.device))

    some = (longest + 1) // 2
    steps = [
        (False, [(1, 0, prompt), (0, 0, 1)]),
        (False, [(0, 1, 1), (1, prompt, 2)]),
        (True, [(1, prompt + 2, longest), (0, 2, longest)]),
        (True, [(0, 2 + some, some), (1, prompt + 2 + longest, longest)]),
        (False, [(0, 0, 2), (1, prompt + 2 + longest + some, 1)]),
        (True, [(0, 2, longest)]),
        (True, [(0, 3, 1)]),
    ]
    for invariant, runs in steps:
        batch = _batch(runs, no_pages, invariant)
        projected = torch.randn(len(batch.slots), heads.width)
        if invariant:  # Row by row, from the same state.
            for copy, original in zip(vars(plain_state).values(), vars(our_state).values(), strict=True):
                copy.copy_(original)
            slot, start, count = runs[0]
            for row in range(count):
                alone = ours(projected[[row, row]], _batch([(slot, start + row, 1)], no_pages, True), plain_state)
        out = ours(projected, batch, our_state)
        _close("the delta rule", out[:-1], _REFERENCE.delta_rule(projected, heads, state, batch)[:-1])
        _close("the recurrent state", our_state.matrices, state.matrices)
        if invariant:
            _same("the delta rule", alone[0], out[count - 1])


def check_sampling(kernels: Kernels[Any], vocabulary: int = 3001, positions: int = 2) -> None:
    rules = [  # temperature, top-p, min-p, presence, frequency, repetition, top-k, two windows, temperature last
        (0, 1, 0, 0, 0, 1, 0, 0, 0, 0),
        (0, 1, 0, 0.5, 0.5, 1.3, 0, 0, 0, 0),
        (0, 1, 0, 0.5, 0.5, 1.3, 0, 3, 0, 0),
        (1, 1, 0, 0, 0, 1, 0, 0, 0, 0),
        (3, 1, 0, 0, 0, 1, 5, 0, 0, 0),
        (2, 0.3, 0, 0, 0, 1, 0, 0, 0, 0),
        (2, 1, 0.3, 0, 0, 1, 0, 0, 0, 0),
        (1.5, 0.8, 0.01, -1, 0.3, 0.9, 40, 0, 0, 0),
        (3, 0.9, 0.05, 0.5, 0.2, 1.2, 40, 5, 5, 1),
    ]
    table = torch.tensor(rules)
    integers = torch.randint(-(2**31), 2**31, (len(rules), 7), dtype=torch.int32)
    integers[:, 0], integers[:, 1], integers[:, 4:] = table[:, 6], 10, table[:, 7:]
    state = SamplerState(table[:, :6].contiguous(), integers, torch.randint(8, (len(rules), 20 + positions)).int())
    rows = torch.arange(len(rules) * positions, dtype=torch.int32)
    slots, places = rows % len(rules), 20 + rows // len(rules)
    logits = 2 * torch.randn(len(rows), vocabulary)
    logits[:, :8] += 7
    inputs = [each.to(kernels.device) for each in (logits, slots, places)]
    tokens = kernels.sample(inputs[0], inputs[1], inputs[2], moved(state, kernels.device))
    if not tokens.cpu().equal(_REFERENCE.sample(logits, slots, places, state)):
        raise KernelError("sampling draws other tokens than the reference")
    penalised = kernels.penalise(inputs[0][:, 3:].contiguous(), 3, inputs[1], inputs[2], moved(state, kernels.device))
    _close("penalising", penalised[:, :8], _REFERENCE.penalise(logits, 0, slots, places, state)[:, 3:11])


def _random_blocks(name: str, rows: int, columns: int) -> Blocks:
    form = FORMATS[name]
    scale = float(torch.rand(())) + 0.1 if form.scaled else 1.0
    if name in FLOATS:
        return Blocks(form, torch.randn(rows, columns).to(FLOATS[name]).view(torch.uint8), scale)
    # Keep the blocks whose scales happen to be moderate, rather than know where each type has them.
    draws = Blocks(form, torch.randint(256, (4096, form.block_bytes), dtype=torch.uint8))
    peaks = draws.dequantise().abs().amax(1)
    moderate = draws.data[(peaks > 0.5) & (peaks < 8)]
    return Blocks(form, moderate[torch.randint(len(moderate), (rows * columns // form.block,))].view(rows, -1), scale)


def _batch(runs: list[tuple[int, int, int]], page_table: Tensor, invariant: bool) -> Batch:
    """Runs are (slot, start, count). A row and a span of padding follow them."""
    positions: list[int] = []
    slots, spans = [], []
    for slot, start, count in runs:
        spans.append((len(positions), count))
        positions += range(start, start + count)
        slots += [slot] * count
    tensors = [torch.tensor(each, dtype=torch.int32) for each in ([*positions, -1], [*slots, 0], [*spans, (0, 0)])]
    return Batch(tensors[0], tensors[1], tensors[2], page_table, max(count for _, count in spans), invariant)


def _close(what: str, ours: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> None:
    error = float((ours.cpu().float() - expected.float()).norm() / expected.float().norm())
    if not error < tolerance:
        raise KernelError(f"{what} differs from the reference by {error:.2g} of its size")


def _same(what: str, alone: Tensor, batched: Tensor) -> None:
    if not alone.equal(batched):
        raise KernelError(f"{what} depends on the batch, so a drafter could change the output")
