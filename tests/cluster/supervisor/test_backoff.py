"""The waits between restarts."""

import asyncio

from tandem.cluster.supervisor.supervisor import Backoff


def test_waits_double_up_to_a_minute_and_reset_after_a_long_or_useful_run(monkeypatch):
    slept = []

    async def sleep(seconds):
        slept.append(seconds)

    async def fail(lives):
        backoff = Backoff()
        for life in lives:
            await backoff.wait(**life)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(fail([{"lived_seconds": 59}] * 10 + [{"lived_seconds": 61}, {}, {}, {"was_useful": True}]))
    assert slept == [0, 0.5, 1, 2, 4, 8, 16, 32, 60, 60, 0, 0.5, 1, 0]
