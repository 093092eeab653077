"""The peak scratch memory of the operations, which the planner counts beside their inputs."""

from dataclasses import dataclass

from tandem.kernels.ops.attention.interface import attention_splits
from tandem.kernels.ops.latent.interface import INDEX_SCORE_BYTES, LATENT_SPLITS
from tandem.kernels.ops.moe.interface import EXPERT_JOB_TOKENS
from tandem.kernels.quant.formats import DeviceKind


@dataclass(frozen=True)
class Scratch:
    """For a batch of so many rows."""

    kind: DeviceKind
    tokens: int
    invariant: bool

    def matmul(self, outputs: int, inputs: int) -> int:
        """The result and what is made from it; in a GPU's prefill, also the weight in half precision."""
        expanded = self.kind == "cuda" and not self.invariant
        return 6 * self.tokens * outputs + expanded * 2 * outputs * inputs

    def delta_rule(self, keys: int, values: int, size: int) -> int:
        """The outputs before their norm; in prefill, also the convolved rows."""
        return 4 * self.tokens * (values * size + (not self.invariant) * ((2 * keys + values) * size + 4 * values))

    def moe(self, count: int, chosen: int, width: int, inner: int) -> int:
        """Logits, routes and the result; on a GPU also the jobs, and each choice's activations and term."""
        pairs = self.tokens * chosen
        routes = 4 * self.tokens * (count + width) + 8 * pairs
        if self.kind == "cpu":  # It takes 128 choices at a time.
            return routes + 24 * pairs + 128 * 6 * (width + inner)
        return routes + 5 * (pairs + count * EXPERT_JOB_TOKENS) + pairs * (2 * inner + 4 * width)

    def attention(self, heads: int, key_heads: int, size: int) -> int:
        """For any share of the heads."""
        split = self.kind == "cuda" and self.invariant
        most = max(keys * (attention_splits(keys) if split else 1) for keys in range(1, key_heads + 1))
        return 4 * self.tokens * heads // key_heads * most * (size + 4)

    def latent(self, heads: int, size: int, selected: int, most_entries: int) -> int:
        """The result, and a GPU's parts of it in decode; a selection, and the scores that it is made from."""
        split = self.kind == "cuda" and self.invariant
        scores = min(4 * self.tokens * most_entries, max(INDEX_SCORE_BYTES, 4 * most_entries)) if selected else 0
        return 4 * self.tokens * (heads * (size + split * LATENT_SPLITS * (size + 4)) + selected) + scores
