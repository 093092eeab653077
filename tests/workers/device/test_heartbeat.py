"""Tests that the heartbeat tells a busy process from a hung one."""

import threading
import time

import pytest
import torch

from support.servers.api import eventually
from tandem.workers.device import heartbeat as heartbeat_module
from tandem.workers.device.heartbeat import Heartbeat, Liveness

STALLED = Liveness(idle=False, progressed=False, busy=False)


def test_a_computing_thread_is_busy_and_a_blocked_one_is_stalled():
    heartbeat, started, computed, released = Heartbeat(), threading.Event(), threading.Event(), threading.Event()

    def work():
        heartbeat.start(torch.device("cpu"))
        started.set()
        matrix = torch.ones(500, 500)
        while not computed.is_set():
            matrix @ matrix
        released.wait()

    def reading():
        time.sleep(0.05)
        return heartbeat.read()

    threading.Thread(target=work).start()
    try:
        started.wait()
        assert sum(reading() == Liveness(False, False, busy=True) for _ in range(5)) >= 4
        computed.set()
        eventually(lambda: reading() == STALLED)
        heartbeat.mark(num_tokens=1)
        assert [reading().progressed for _ in range(2)] == [True, False]
        with heartbeat.waiting:
            assert reading().idle
    finally:
        computed.set()
        released.set()


def test_a_loading_thread_reports_where_it_is(monkeypatch):
    monkeypatch.setattr(heartbeat_module, "_STACK_SECONDS", 0)
    heartbeat, first, second = Heartbeat(), threading.Event(), threading.Event()

    def tune():
        second.wait()

    def load():
        with heartbeat.loading():
            first.wait()
            tune()

    def functions():
        return [call.split()[0] for call in heartbeat.read().stack]

    thread = threading.Thread(target=load)
    thread.start()
    try:
        eventually(lambda: functions()[:3] == ["wait", "wait", "load"])
        first.set()
        eventually(lambda: functions()[:4] == ["wait", "wait", "tune", "load"])
    finally:
        first.set()
        second.set()
    thread.join()
    assert functions() == []


@pytest.mark.gpu
def test_a_gpu_that_completes_events_progresses_and_a_spinning_one_is_stalled():
    heartbeat, cycles_a_second = Heartbeat(), 1_500_000_000
    heartbeat.start(torch.device("cuda:0"))

    def readings_while_the_host_waits():
        waiting = threading.Thread(target=torch.cuda.current_stream().record_event().synchronize)
        waiting.start()
        heartbeat.read()
        readings = [time.sleep(0.5) or heartbeat.read() for _ in range(3)]
        assert waiting.is_alive()
        waiting.join()
        return readings

    for _ in range(120):
        torch.cuda._sleep(cycles_a_second // 40)
        heartbeat.mark(num_tokens=2048)
    assert all(reading.progressed for reading in readings_while_the_host_waits())
    torch.cuda._sleep(3 * cycles_a_second)
    assert readings_while_the_host_waits() == [STALLED] * 3
