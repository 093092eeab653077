"""The watchdog's limit on a stalled load, with rounds that take no time. `tests/e2e/failures/` has the rest."""

import asyncio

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
