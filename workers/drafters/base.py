"""The interface of every drafter, whether it runs inside a shard or in a draft worker."""

from tandem.workers.distributed.channel import Channel
from tandem.workers.protocol.step import DraftRequest, NewSequence, Step
from tandem.workers.runner.model_runner import TargetStates


class Drafter:
    """The base class, which proposes nothing.

    A drafter that works from tokens overrides `add_sequence`, `append_tokens` and `remove_sequence`. One that reads
    the target's hidden states overrides `on_step`. A proxy for other processes overrides `connect` or `dispatch`.
    """

    def capture_graphs(self) -> None:
        """Capture the CUDA graphs, once, after loading."""

    def warm_up(self) -> None:
        """Run every kernel once, so that no request waits for a compiler."""

    def connect(self, channel: Channel) -> None:
        """Take the channel of a draft worker. A drafter that has no use for one closes it."""
        channel.close()

    def add_sequence(self, sequence: NewSequence) -> None:
        """Start a sequence in an empty slot. Its tokens follow through `append_tokens`."""

    def append_tokens(self, slot: int, tokens: list[int]) -> None:
        """Append accepted tokens, and roll back whatever was proposed beyond them."""

    def remove_sequence(self, slot: int) -> None:
        """Forget a sequence that has finished or has been preempted."""

    def on_step(self, step: Step, states: TargetStates) -> None:
        """Read the hidden states of a step that the target has just launched."""

    def on_idle(self) -> None:
        """Do deferred work, which delays no request now."""

    def save_cache(self, seconds: float) -> None:
        """Write to disk what the target's steps have not, such as a prefix cache of the drafter's own."""

    def dispatch(self, request: DraftRequest) -> None:
        """Send a request to the drafter's other processes. The leader calls this just before `propose`."""

    def propose(self, request: DraftRequest) -> dict[int, list[int]]:
        """Return the drafts by slot. A draft may be shorter than requested, or missing."""
        return {}


def common_prefix_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
