"""The most memory that the operations take beside their inputs."""

from dataclasses import dataclass

from tandem.kernels.formats import DeviceKind

EXPERT_JOB_TOKENS = 64
DELTA_CHUNK = 32  # A GPU's prefill takes this many tokens of the delta rule at a time.
DELTA_SOLVED_BYTES = 2 * DELTA_CHUNK * (2 * (DELTA_CHUNK + 8) + 4)  # `Solved` in delta_rule_chunked.cu
LATENT_SPLITS = 8  # the parts that a GPU cuts a row's entries into for decode
INDEX_SCORE_BYTES = 64 << 20  # A GPU scores as many rows at a time as fit in this.


def attention_splits(key_heads: int) -> int:
    """The parts that a GPU cuts a long context into for decode: enough for one sequence to fill the card."""
    return 128 if key_heads <= 2 else 64 if key_heads <= 4 else 32


@dataclass(frozen=True)
class Scratch:
    """For a batch of so many rows."""

    kind: DeviceKind
    rows: int
    invariant: bool

    def product(self, outputs: int, inputs: int) -> int:
        """The result and what is made from it; in a GPU's prefill, also the weight in half precision."""
        expanded = self.kind == "cuda" and not self.invariant
        return 6 * self.rows * outputs + expanded * 2 * outputs * inputs

    def delta_rule(self, keys: int, values: int, size: int) -> int:
        """The outputs before their norm; in prefill, also the convolved rows."""
        return 4 * self.rows * (values * size + (not self.invariant) * ((2 * keys + values) * size + 4 * values))

    def experts(self, count: int, chosen: int, width: int, inner: int) -> int:
        """Logits, routes and the result; on a GPU also the jobs, and each choice's activations and term."""
        pairs = self.rows * chosen
        routes = 4 * self.rows * (count + width) + 8 * pairs
        if self.kind == "cpu":  # It takes 128 choices at a time.
            return routes + 24 * pairs + 128 * 6 * (width + inner)
        return routes + 5 * (pairs + count * EXPERT_JOB_TOKENS) + pairs * (2 * inner + 4 * width)

    def attention(self, heads: int, key_heads: int, size: int) -> int:
        """For any share of the heads."""
        split = self.kind == "cuda" and self.invariant
        most = max(keys * (attention_splits(keys) if split else 1) for keys in range(1, key_heads + 1))
        return 4 * self.rows * heads // key_heads * most * (size + 4)

    def latent(self, heads: int, size: int, selected: int, most_entries: int) -> int:
        """The result, and a GPU's parts of it in decode; a selection, and the scores that it is made from."""
        split = self.kind == "cuda" and self.invariant
        scores = min(4 * self.rows * most_entries, max(INDEX_SCORE_BYTES, 4 * most_entries)) if selected else 0
        return 4 * self.rows * (heads * (size + split * LATENT_SPLITS * (size + 4)) + selected) + scores
