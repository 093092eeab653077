"""A seeded mix of arrivals, cancellations, pauses, preemption, drafts and salts, on a tiny KV cache and host RAM."""

import random
from collections import deque
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from support.engines.toy_device import ScriptedDrafter, ToyDevice, plain
from tandem.kernels.batch import PAGE_TOKENS
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.engine.scheduler import Scheduler
from tandem.workers.kv_cache.manager import KVCacheManager
from tandem.workers.protocol.messages import Request
from tandem.workers.protocol.step import Step
from tandem.workers.speculative.speculator import Speculator


class Traffic:
    """Drives a scheduler as the engine's loops do. Requests arrive and are cancelled wherever the engine polls."""

    def __init__(self, seed):
        self.random = choose = random.Random(seed)
        self.pages, self.tiers, self.drafts = choose.randint(14, 24), choose.choice([1, 1, 1, 3]), choose.choice([0, 3])
        has_disk = choose.random() < 0.5
        self.config = EngineConfig(
            parallel=choose.choice([1, 3, 4]),
            prefill_chunk=choose.choice([100, 600, 600, 600]),
            draft_max=self.drafts,
            reuse_prefixes=True,
            snapshots=choose.choice([0, 0, 1, 2, 6]),
            host_pages=choose.choice([16, 40] if has_disk else [0, 1, 5, 16, 40]),
            cache_disk="disk" if has_disk else None,
            cache_disk_bytes=1 << 30,
            int8_prefill=choose.random() < 0.5,
            decode_share=0.2,
        )
        self.requests, self.tokens, self.open, self.disk = [], [], set(), {}

    def run(self, count):
        """Start an engine, serve this many more requests, and save the prefix cache."""
        self.count, self.in_flight = len(self.requests) + count, deque()
        self.device = ToyDevice(self.config.snapshots)
        self.device.disk = self.disk
        manager = KVCacheManager(self.config, self.pages * PAGE_TOKENS, self.device.on_disk)
        speculator = Speculator(self.config, ScriptedDrafter(2) if self.drafts else None)
        self.scheduler = Scheduler(self.config, manager, speculator, self.tiers, cuts=self.random.random() < 0.5)
        stalled = 0
        while len(self.requests) < self.count or self.in_flight or not self.scheduler.idle:
            if manager.offloader.is_reading and not self.in_flight:
                manager.offloader.run_transfers(self.device.apply)
            self.poll()
            if scheduled := self.scheduler.schedule():
                self.in_flight.append((scheduled, self.launch(scheduled)))
            if self.in_flight and (not scheduled or len(self.in_flight) == max(self.tiers, 2)):
                self.finish(*self.in_flight.popleft())
            stalled = 0 if scheduled or self.scheduler.idle else stalled + 1
            assert stalled < 100, "the scheduler is stuck"
        assert not self.open and not manager.tokens_used
        if manager.offloader.is_reading:
            manager.offloader.run_transfers(self.device.apply)
        plan = SimpleNamespace(engine_config=self.config, page_bytes=1, snapshot_bytes=1)
        manager.offloader.save(plan, 60, self.device.apply)

    def poll(self):
        choose = self.random
        if len(self.requests) < self.count and (self.scheduler.idle or choose.random() < 0.1):
            self.arrive()
        if self.open and choose.random() < 0.005:
            self.scheduler.cancel(cancelled := choose.choice(sorted(self.open)))
            self.open.remove(cancelled)
        if self.disk and choose.random() < 0.02:
            self.device.damaged.add(choose.choice(list(self.disk)))

    def arrive(self):
        """A prompt is an earlier chat with a new turn, an edited one, or a new one. A salt may be new to its tokens."""
        choose, prompt, salt = self.random, [], self.random.choice("ab")
        if self.requests and choose.random() < 0.8:
            earlier = choose.choice(self.requests)
            prompt = (earlier.prompt + self.tokens[earlier.id])[: choose.choice([None, None, choose.randint(1, 600)])]
            salt = earlier.cache_salt if choose.random() < 0.9 else f"new {len(self.requests)}"
        max_tokens = choose.choice([1, 10, 140, 270])
        prompt = (prompt + [choose.randrange(9)] * choose.randint(1, 550))[: self.pages * PAGE_TOKENS - max_tokens]
        request = Request(id=len(self.requests), prompt=prompt, max_tokens=max_tokens, cache_salt=salt)
        self.requests.append(request)
        self.tokens.append([])
        self.open.add(request.id)
        self.scheduler.add(request)

    def launch(self, scheduled):
        if not (step := scheduled.step).pausable:
            assert step.num_tokens <= self.config.prefill_chunk
            return [self.device.run(part) for part, _ in step.parts()][-1]
        assert not step.cuts
        while self.in_flight:
            self.finish(*self.in_flight.popleft())
        self.device.run(replace(step, spans=[]))
        for _ in range(self.random.randint(0, 40)):
            self.poll()
            if inside := self.scheduler.schedule():
                self.finish(inside, self.launch(inside))
        sampled = self.device.run(Step(True, step.spans))
        self.scheduler.end_pause()
        return sampled

    def finish(self, scheduled, sampled):
        for output in self.scheduler.update_from_output(scheduled, sampled):
            request = self.requests[output.id]
            self.tokens[output.id] += output.tokens
            if output.cached:
                others = [each for each in self.requests if each.cache_salt == request.cache_salt]
                assert len(others) > 1, "a prefix was shared between salts"
            if output.finish:
                assert self.tokens[output.id] == plain(request)
                self.open.remove(output.id)


@pytest.mark.parametrize("seed", range(12))
def test_every_request_that_is_not_cancelled_gets_the_output_of_plain_decoding(seed):
    traffic = Traffic(seed)
    traffic.run(30)
    traffic.run(10)
