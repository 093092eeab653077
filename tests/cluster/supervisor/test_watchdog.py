"""The watchdog's limit on a stalled load, with rounds that take no time. `tests/e2e/failures/` has the rest."""

import asyncio
from dataclasses import replace

import pytest

from tandem.cluster.supervisor.watchdog import Watchdog
from tandem.workers.device.heartbeat import Liveness


class Loading:
    name, state, loaded, rounds, verdict = "shard 0", "loading", 0.0, 0, None

    def __init__(self, advances, busy):
        self._advances, self._busy = advances, busy

    def probe(self):
        self.rounds += 1
        self.loaded += self._advances * (self.rounds % 500 == 0) / 10
        self.state = "dead" if self.rounds == 2000 else self.state
        return Liveness(idle=False, progressed=False, busy=self._busy)

    def mark_failed(self, failure):
        self.state, self.verdict = "dead", str(failure)


@pytest.mark.parametrize(
    ("advances", "busy", "verdict"),
    [(False, False, "shard 0: loading has made no progress for 600 s"), (True, False, None), (False, True, None)],
)
def test_a_load_is_a_hang_only_if_it_neither_advances_nor_computes(monkeypatch, advances, busy, verdict):
    sleep, actor = asyncio.sleep, Loading(advances, busy)
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(0))
    asyncio.run(Watchdog([actor], actor, 6).watch())
    assert actor.verdict == verdict


class WithStack(Loading):
    def __init__(self, name, busy, stack):
        super().__init__(advances=False, busy=busy)
        self.name, self._stack = name, stack

    def probe(self):
        return replace(super().probe(), stack=self._stack(self.rounds))


@pytest.mark.parametrize("moves", [False, True])
def test_a_rank_that_spins_in_one_call_is_a_hang_and_is_named_with_the_call(monkeypatch, moves):
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(0))
    waiting = WithStack("shard 0", False, lambda rounds: ("barrier (a.py:1)",))
    spinning = WithStack("shard 1", True, lambda rounds: ("sync (b.py:2)", f"tune (c.py:{moves * rounds // 100})"))
    spinning.mark_failed = lambda failure: [Loading.mark_failed(each, failure) for each in (waiting, spinning)]
    asyncio.run(Watchdog([waiting, spinning], waiting, 6).watch())
    assert spinning.verdict == (
        None
        if moves
        else "shard 1: loading has made no progress for 600 s; it is spinning, as it does when a GPU hangs, in "
        "sync (b.py:2), called by tune (c.py:0)"
    )
