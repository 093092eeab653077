"""Tests of what the ranks of a tensor split send each other."""

import pytest

from support.engines.engine import complete, request, start_engine
from support.engines.watched_shard import NOTES, MailboxShard, NcclShard, WatchedShard
from support.models.tiny import tiny_model
from tandem.workers.actors import standalone

HALF_THE_VOCABULARY, CANDIDATES = 256, 128


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.setenv(NOTES, str(tmp_path / "notes"))
    return tmp_path / "notes"


def test_greedy_and_top_k_sampling_gather_only_the_best_candidates(notes, monkeypatch):
    monkeypatch.setattr(standalone, "Shard", WatchedShard)
    with start_engine(tiny_model("qwen3").gguf, devices=2, ngram=True) as engine:

        def widest(**sampling):
            notes.write_text("")
            complete(engine, [request([5, 6, 7] * 4, 8, **sampling)])
            return max(int(line.split()[1]) for line in notes.read_text().splitlines())

        assert widest() == CANDIDATES
        assert widest(temperature=1, top_k=20, top_p=0.95, presence_penalty=1.5) == CANDIDATES
        assert widest(temperature=1, top_k=0) == HALF_THE_VOCABULARY


@pytest.mark.gpu
@pytest.mark.parametrize(("peer_memory", "bf16"), [(True, True), (False, True), (False, False)])
def test_the_custom_all_reduce_gives_the_same_bits_as_nccl(notes, monkeypatch, peer_memory, bf16):
    model, limits = tiny_model("qwen3"), dict(bf16_all_reduce=bf16)

    def answers():
        with start_engine(model.gguf, devices=2, kind="cuda", ngram=True, limits=limits) as engine:
            return [complete(engine, [request(case.prompt, 16, logprobs=5)])[0] for case in model.cases[:2]]

    monkeypatch.setenv("TANDEM_TUNE", "1")  # At 0 the mailboxes would not be tried.
    monkeypatch.setenv("NCCL_P2P_DISABLE", str(int(not peer_memory)))
    monkeypatch.setattr(standalone, "Shard", MailboxShard)
    ours = answers()
    assert "summed" in notes.read_text()
    notes.unlink()
    monkeypatch.setattr(standalone, "Shard", NcclShard)
    assert answers() == ours and not notes.exists()
