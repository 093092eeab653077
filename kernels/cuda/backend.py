"""The operations on an NVIDIA GPU: half-precision operands, float32 sums."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels import paged_cache
from tandem.kernels.blocks import Blocks
from tandem.kernels.cuda import latent as latent_attention
from tandem.kernels.cuda import scored, w8a8
from tandem.kernels.cuda.attention import attend
from tandem.kernels.cuda.delta_rule import delta_rule
from tandem.kernels.cuda.drafting import best_logits, convolve_blocks
from tandem.kernels.cuda.experts import add_gated, mix_experts, route
from tandem.kernels.cuda.grouped import grouped_linear
from tandem.kernels.cuda.launch import Kernel, Launcher
from tandem.kernels.cuda.matmul import GATE_RUN, Matrix
from tandem.kernels.cuda.packing import Packed, layout_of
from tandem.kernels.cuda.streams import read_streams, write_streams
from tandem.kernels.interface import (
    SILU,
    TANH_GELU,
    WHOLE_PAST,
    Activation,
    Batch,
    Closing,
    DeltaHeads,
    DeltaState,
    Experts,
    Heads,
    Kernels,
    Latent,
    LatentState,
    Mixing,
    Reach,
    Routes,
    SamplerState,
    Scoring,
)

_SAMPLE = Kernel("sample.cu", "sample", warps=32, shared_bytes=81 << 10)
_PENALISE = Kernel("sample.cu", "penalise_rows", warps=32)
_ACTIVATE = {gelu: Kernel("rowwise.cu", f"activate<128, {int(gelu)}>", warps=4) for gelu in (False, True)}
_GATE = Kernel("gate.cu", "gate<128>", warps=4)
_TAP = Kernel("tap.cu", "tap<128>", warps=4)


class CudaKernels(Kernels[Matrix]):
    activation_dtype = torch.float16

    def __init__(self, launch: Launcher) -> None:
        self.device, self._launch = launch.device, launch
        self.untuned_mixtures: list[tuple[Experts[Matrix], int]] = []

    def matrix(self, parts: Sequence[Blocks]) -> Matrix:
        return Matrix.stacked(self._launch, parts)

    def gated_matrix(self, gate: Blocks, up: Blocks, activation: Activation = SILU) -> Matrix:
        if activation not in (SILU, TANH_GELU):
            raise ValueError(f"the GPU kernels have no gated product with {activation}")
        return Matrix.gated(self._launch, gate, up, gelu=activation == TANH_GELU)

    def packed(self, matrix: Matrix) -> Tensor:
        (part,) = matrix.parts
        return part.data

    def matrix_over(self, packed: Tensor, like: Blocks) -> Matrix:
        return Matrix(self._launch, [Packed(layout_of(like.format), packed, like.rows, like.columns)])

    def embed(self, table: Matrix, tokens: Tensor, first: int) -> Tensor:
        return table.embed(tokens, first)

    def linear(self, x: Tensor, weight: Matrix, invariant: bool) -> Tensor:
        if invariant or weight.fuses(len(x)):
            return weight.fused_product(x, invariant)
        if self.int8_prefill and w8a8.suits(weight, len(x)):
            return w8a8.linear(x, weight)
        return self._dense_product(x, weight.expand())

    def gated_linear(self, x: Tensor, weight: Matrix, invariant: bool) -> Tensor:
        if invariant or weight.fuses(len(x)):
            both = weight.fused_product(x, invariant)
            if weight.interleaved:
                return both
        elif self.int8_prefill and w8a8.suits(weight, len(x)):
            return w8a8.linear(x, weight, gated=True)
        else:
            both = x @ weight.expand().T
        width = weight.rows // 2
        out = x.new_empty(len(x), width)
        run = GATE_RUN if weight.interleaved else width
        self._launch(_ACTIVATE[weight.gelu], (len(x), -(-width // (8 * 128)), 1), both.half(), out, width, run)
        return out

    def add_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        rows, width = residual.shape
        warps = min(8, -(-width // 128))
        out = torch.empty_like(residual, dtype=torch.float16)
        kernel = Kernel("rowwise.cu", f"add_norm<{width}, {warps}>", warps, 4 * warps)
        self._launch(kernel, (rows, 1, 1), residual, delta, weight, out, float(epsilon))
        return out

    def close_and_norm(
        self, residual: Tensor, terms: Sequence[Tensor], closing: Closing, weights: Tensor, epsilon: float
    ) -> Tensor:
        (rows, width), stack = residual.shape, weights.shape[:-1]
        warps = min(8, -(-width // 128))
        out = residual.new_empty(*stack, rows, width, dtype=torch.float16)
        function = f"close_and_norm<{width}, {warps}, {len(terms)}, {stack.numel()}>"
        self._launch(
            Kernel("rowwise.cu", function, warps, 4 * 4 * warps),
            (rows, 1, 1),
            *(residual, terms[0], terms[-1], closing.term_norms, closing.norm, closing.scale),
            *(weights, out, float(epsilon)),
        )
        return out

    def tap(self, residual: Tensor, scale: float, into: Tensor) -> None:
        """A kernel of torch's would keep those on either side of it from overlapping."""
        rows, width = residual.shape
        self._launch(_TAP, (rows, -(-width // (4 * 128)), 1), residual, into, width, into.stride(0), float(scale))

    def rotate_and_store(self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        queries = qkv.new_empty(len(qkv), heads.queries * heads.size, dtype=torch.float16)
        shape = f"{heads.size}, {paged_cache.type_of(cache).bits}, {int(heads.adjacent_pairs)}"
        values = f"{int(heads.values != 'plain')}, {int(heads.values == 'normed keys')}"
        self._launch(
            Kernel("rowwise.cu", f"rotate_and_store<{shape}, 4, {values}>", 4, 4 * 4 * heads.size),
            (len(qkv), -(-(heads.queries + 2 * heads.keys) // 4), 1),
            *(qkv, queries, cache, batch.positions, batch.slots, batch.page_table),
            *(heads.frequencies, heads.bias, heads.query_norm, heads.key_norm),
            *(batch.page_table.shape[1], heads.queries, heads.keys, len(heads.frequencies)),
            *(float(heads.magnitude), float(heads.epsilon)),
        )
        return queries

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, scale: float, reach: Reach = WHOLE_PAST) -> Tensor:
        return attend(self._launch, queries, cache, batch, scale, reach)

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        out = torch.empty_like(x)
        self._launch(_GATE, (-(-x.numel() // (4 * 128)), 1, 1), x, gates, out, x.numel())
        return out

    def delta_rule(self, projected: Tensor, heads: DeltaHeads, state: DeltaState, batch: Batch) -> Tensor:
        return delta_rule(self._launch, projected, heads, state, batch)

    def route(self, logits: Tensor, chosen: int, positions: Tensor) -> Routes:
        return route(self._launch, logits, chosen, positions)

    def reserve_for_experts(self, experts: Experts[Matrix], chosen: int) -> Experts[Matrix]:
        Matrix.untuned -= [experts.gate, experts.up, experts.down]
        self.untuned_mixtures.append((experts, chosen))
        return experts

    def mix_experts(self, x: Tensor, routes: Routes, experts: Experts[Matrix], invariant: bool) -> Tensor:
        return mix_experts(self._launch, x, routes, experts, invariant)

    def add_gated(self, total: Tensor, term: Tensor, x: Tensor, gate: Tensor) -> None:
        add_gated(self._launch, total, term, x, gate)

    def route_by_scores(self, logits: Tensor, scoring: Scoring, batch: Batch) -> Routes:
        return scored.route_by_scores(self._launch, logits, scoring, batch)

    def activate(self, both: Tensor, activation: Activation) -> Tensor:
        return scored.activate(self._launch, both, activation)

    def grouped_matrix(self, blocks: Blocks, groups: int) -> Matrix:
        matrix = self.matrix([blocks])
        Matrix.untuned.discard(matrix)
        return matrix

    def grouped_linear(self, x: Tensor, weight: Matrix, invariant: bool) -> Tensor:
        return grouped_linear(x, weight, invariant)

    def write_streams(self, streams: Tensor, terms: Sequence[Tensor], shares: Tensor) -> None:
        write_streams(self._launch, streams, terms, shares)

    def read_streams(
        self, streams: Tensor, terms: Sequence[Tensor], shares: Tensor | None, mixing: Mixing, norm: Tensor
    ) -> tuple[Tensor, Tensor]:
        return read_streams(self._launch, streams, terms, shares, mixing, norm)

    def store_latent(
        self, projected: Tensor, latent: Latent, state: LatentState, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        return latent_attention.store_latent(self._launch, projected, latent, state, batch)

    def select_entries(
        self, queries: Tensor, projected: Tensor, latent: Latent, state: LatentState, batch: Batch
    ) -> Tensor:
        return latent_attention.select_entries(self._launch, queries, projected, latent, state, batch)

    def attend_latent(
        self,
        queries: Tensor,
        entries: Tensor,
        selected: Tensor | None,
        latent: Latent,
        state: LatentState,
        batch: Batch,
    ) -> Tensor:
        return latent_attention.attend_latent(self._launch, queries, entries, selected, latent, state, batch)

    def keep_entries(self, entries: Tensor, state: LatentState, batch: Batch) -> None:
        latent_attention.keep_lines(self._launch, entries, state.window, batch)

    def convolve_blocks(self, x: Tensor, base: Tensor, added: Tensor, block: int) -> Tensor:
        return convolve_blocks(self._launch, x, base, added, block)

    def best_logits(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return best_logits(self._launch, logits, count)

    def penalise(self, logits: Tensor, first: int, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
        out = logits.clone()
        self._launch(
            _PENALISE,
            (len(logits), 1, 1),
            *(logits, out, slots, positions, state.reals, state.integers, state.history),
            *(logits.shape[1], state.history.shape[1], first),
        )
        return out

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
        out = torch.empty_like(slots)
        self._launch(
            _SAMPLE,
            (len(logits), 1, 1),
            *(logits, torch.empty_like(logits), out, slots, positions, state.reals, state.integers, state.history),
            *(logits.shape[1], state.history.shape[1]),
        )
        return out

    def _dense_product(self, x: Tensor, dense: Tensor) -> Tensor:
        return torch.mm(x, dense.T, out_dtype=torch.float32)
