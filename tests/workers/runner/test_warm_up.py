"""The order of a rank's warm-up."""

from support.engines.engine import plan_for
from support.models.tiny import tiny_model
from tandem.kernels.backends.cpu import CpuKernels
from tandem.workers.actors.rank import Rank
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.runner.host_cache import HostCache


def test_a_whole_chunk_is_timed_before_host_memory_is_pinned(monkeypatch):
    events = []

    def choose_overlap(self, prefill, tokens, device):
        prefill()
        events.append(f"timed {tokens} tokens")

    monkeypatch.setattr(Collectives, "choose_overlap", choose_overlap)
    monkeypatch.setattr(HostCache, "warm_up", lambda self: events.append("began to pin"))
    Rank(plan_for(tiny_model("qwen3").gguf, limits=dict(int8_prefill=True)), 0, CpuKernels(1), Collectives())
    assert events == ["timed 128 tokens", "began to pin"]
