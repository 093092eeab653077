"""Tests of prefix cache hits and of the order of admission, on the scheduler tests' fake device."""

import pytest
from msgspec.structs import replace

from support.engines.engine import make_scheduler
from support.engines.toy_device import ToyDevice, plain
from support.models.tiny import tiny_model
from tandem.cluster.config import Config
from tandem.cluster.planning.models import Models
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.protocol.messages import Request


class Engine:
    def __init__(self, config, cache_tokens):
        self.scheduler, self.device = make_scheduler(config, cache_tokens), ToyDevice(config.snapshots)
        self.finished, self.largest_batch = [], 0

    def run(self, requests):
        """Return how many prompt tokens each found in the cache."""
        for request in requests:
            self.scheduler.add(request)
        tokens, cached = {each.id: [] for each in requests}, {each.id: 0 for each in requests}
        while scheduled := self.scheduler.schedule():
            self.largest_batch = max(self.largest_batch, len(scheduled.step.spans) * (not scheduled.step.prefill))
            for output in self.scheduler.update_from_output(scheduled, self.device.run(scheduled.step)):
                tokens[output.id] += output.tokens
                cached[output.id] += output.cached
                self.finished += [output.id] * bool(output.finish)
        assert list(tokens.values()) == list(map(plain, requests))
        return list(cached.values())

    def ask(self, prompt, max_tokens=1, **fields):
        return self.run([Request(id=0, prompt=prompt, max_tokens=max_tokens, **fields)])[0]


def caching(snapshots, parallel=4):
    return EngineConfig(parallel=parallel, prefill_chunk=256, reuse_prefixes=True, snapshots=snapshots)


@pytest.mark.parametrize("family", ["qwen35", "gemma4"])
@pytest.mark.parametrize("chats", [8, 24])
def test_by_default_chats_that_take_turns_find_their_earlier_turns(family, chats):
    config = Config(model=str(tiny_model(family).gguf), ctx_size=65536)
    plan = Models(config).plan([DeviceBudget("cpu:0", 8 << 30)])
    engine = Engine(plan.engine_config, plan.ctx_size)
    for length in (600, 900, 1200, 1500):
        found = [engine.ask([chat] * length) for chat in range(chats)]
        assert length == 600 or min(found) > 0.8 * (length - 300)


@pytest.mark.parametrize("keeps_reply", [False, True])
def test_a_busy_chat_does_not_evict_the_newest_snapshot_of_an_idle_one(keeps_reply):
    engine, idle, busy = Engine(caching(4), 16384), [1] * 600, [2] * 300
    engine.ask(idle)
    for turn in range(6):
        earlier = len(busy)
        busy = busy + [turn] * 300
        assert engine.ask(busy, 330) >= (earlier - 256 if turn else 0)
        busy = busy + plain(Request(id=0, prompt=busy, max_tokens=330)) * keeps_reply
    assert engine.ask(idle + [3] * 10) == 576


@pytest.mark.parametrize("keeps_reply", [False, True])
def test_every_chat_keeps_one_snapshot_before_any_keeps_two(keeps_reply):
    engine, chats = Engine(caching(9), 32768), [[chat] * 600 for chat in range(8)]
    earlier = 0
    for turn in range(3):
        for chat in chats:
            assert engine.ask(list(chat), 330) >= earlier - 72
            length = len(chat)
            chat += plain(Request(id=0, prompt=list(chat), max_tokens=330)) * keeps_reply + [turn] * 300
        earlier = length


def test_long_reasoning_that_is_dropped_does_not_evict_the_snapshot_in_the_prompt():
    engine = Engine(caching(2), 16384)
    assert [engine.ask([1] * (600 + turn), 330) for turn in range(4)] == [0, 576, 576, 576]


def test_a_shared_system_prompt_outlives_the_chats_that_go_on_from_it():
    engine, system = Engine(caching(3), 16384), [1] * 512
    assert [engine.ask(system + [chat] * 300) for chat in range(2, 8)] == [0, 0, 512, 512, 512, 512]


@pytest.mark.parametrize("snapshots", [0, 8])
def test_requests_that_share_a_long_prefix_run_together(snapshots):
    engine, prefix = Engine(caching(snapshots), 8192), [1] * 5000
    engine.ask(prefix)
    assert engine.run([Request(id=i, prompt=prefix + [i] * 20, max_tokens=8) for i in range(4)]) == [4992] * 4
    assert engine.largest_batch == 4


def test_cached_pages_beyond_the_last_snapshot_are_not_counted_as_shared():
    """The second request must compute them again, and the cache has no room for that beside the first."""
    engine = Engine(caching(1), 1024)
    engine.run([Request(id=0, prompt=[1] * 700, max_tokens=30), Request(id=1, prompt=[1] * 600, max_tokens=2)])
    assert engine.finished == [0, 1]


def test_a_short_request_does_not_wait_for_all_the_choices_of_an_earlier_one():
    engine = Engine(caching(0), 8192)
    choices = [Request(id=i, prompt=[1] * 10, max_tokens=8, group=0) for i in range(256)]
    engine.run([*choices, Request(id=256, prompt=[2], max_tokens=2, group=256)])
    assert engine.finished.index(256) < 4
    assert [each for each in engine.finished if each != 256] == list(range(256))


def test_groups_take_turns_for_one_slot_and_requests_without_one_keep_their_order():
    engine, groups = Engine(caching(0, parallel=1), 8192), [7, 7, 7, 8, 8, None, None]
    engine.run([Request(id=i, prompt=[1], max_tokens=2, group=group) for i, group in enumerate(groups)])
    assert engine.finished == [0, 3, 5, 6, 1, 4, 2]


@pytest.mark.parametrize("snapshots", [0, 8])
def test_only_requests_with_the_same_salt_share_a_prefix(snapshots):
    engine, salts = Engine(caching(snapshots), 8192), ["a", "", "b", "a", "", "b"]
    assert [engine.ask([1] * 600, cache_salt=salt) for salt in salts] == [0, 0, 0, 576, 576, 576]


@pytest.mark.parametrize("snapshots", [0, 8])
def test_without_cache_prompt_the_whole_prompt_is_computed_and_still_serves_later_requests(snapshots):
    engine, request = Engine(caching(snapshots), 8192), Request(id=0, prompt=[1] * 600, max_tokens=2)
    found = [engine.run([replace(request, cache_prompt=each)])[0] for each in (False, True, False)]
    assert found == [0, 576, 0]
