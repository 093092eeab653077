"""The peak scratch memory of the operations, which the planner counts beside their inputs."""

from dataclasses import dataclass

from tandem.kernels.ops.attention.interface import attention_splits
from tandem.kernels.ops.latent.interface import INDEX_SCORE_BYTES, LATENT_SPLITS
from tandem.kernels.ops.moe.interface import EXPERT_JOB_TOKENS
from tandem.kernels.quant.formats import DeviceKind


@dataclass(frozen=True)
class Scratch:
    """Each method returns the bytes that an operation needs for a batch of `tokens` tokens."""

    kind: DeviceKind
    tokens: int
    invariant: bool

    def matmul(self, outputs: int, inputs: int) -> int:
        """Count the result and its activation. A GPU's prefill also needs the weight in float16, or less in int8."""
        expanded = self.kind == "cuda" and not self.invariant
        return 6 * self.tokens * outputs + expanded * 2 * outputs * inputs

    def activation_order(self, outputs: int, inputs: int) -> int:
        """Count what a matrix with `input_columns` needs beside `matmul`: the gathered input, and a stack's parts."""
        return 4 * self.tokens * (inputs + outputs)

    def delta_rule(self, keys: int, values: int, size: int) -> int:
        """Count the outputs before their norm. Prefill also needs the convolution's outputs."""
        return 4 * self.tokens * (values * size + (not self.invariant) * ((2 * keys + values) * size + 4 * values))

    def moe(self, count: int, top_k: int, width: int, inner: int) -> int:
        """Count the logits, routes and result. A GPU also needs the jobs, and each pair's activations and output."""
        pairs = self.tokens * top_k
        routes = 4 * self.tokens * (count + width) + 8 * pairs
        if self.kind == "cpu":  # The CPU takes 128 (token, expert) pairs at a time.
            return routes + 24 * pairs + 128 * 6 * (width + inner)
        return routes + 5 * (pairs + count * EXPERT_JOB_TOKENS) + pairs * (2 * inner + 4 * width)

    def attention(self, heads: int, kv_heads: int, size: int) -> int:
        """Count the partial results, for whichever slice of the heads needs the most."""
        split = self.kind == "cuda" and self.invariant
        limit = max(keys * (attention_splits(keys) if split else 1) for keys in range(1, kv_heads + 1))
        return 4 * self.tokens * heads // kv_heads * limit * (size + 4)

    def latent(self, heads: int, size: int, selected: int, max_entries: int) -> int:
        """Count the result, a GPU's partial results in decode, and the indexer's scores and selection."""
        split = self.kind == "cuda" and self.invariant
        scores = min(4 * self.tokens * max_entries, max(INDEX_SCORE_BYTES, 4 * max_entries)) if selected else 0
        return 4 * self.tokens * (heads * (size + split * LATENT_SPLITS * (size + 4)) + selected) + scores
