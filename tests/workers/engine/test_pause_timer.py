"""When a long prefill pauses, on a simulated clock."""

from types import SimpleNamespace

import torch

from tandem.workers.engine import pause_timer


def sublayers_between_pauses(monkeypatch, share, step_times):
    """Each sublayer takes one unit of time."""
    clock, counts = SimpleNamespace(now=0), []
    monkeypatch.setattr(pause_timer, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    timer = pause_timer.PauseTimer(share, torch.device("cpu"))
    timer.start()
    for step_time in step_times:
        resumed = clock.now
        clock.now += 1
        while not timer.is_due():
            clock.now += 1
        counts.append(clock.now - resumed)
        with timer.paused():
            clock.now += step_time
    return counts


def test_decode_steps_get_their_share_of_the_time(monkeypatch):
    assert sublayers_between_pauses(monkeypatch, 0.25, [7] * 4) == [1, 21, 21, 21]


def test_one_slow_step_does_not_lengthen_the_next_wait_but_a_lasting_change_does(monkeypatch):
    assert sublayers_between_pauses(monkeypatch, 0.25, [7, 20, 7, 7]) == [1, 21, 21, 21]
    assert sublayers_between_pauses(monkeypatch, 0.25, [7, 10, 10, 10, 10, 10])[-1] == 30
