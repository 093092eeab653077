"""Tests of the policy for host RAM and the disk, on a fake device that notices any wrong page or state."""

from collections import deque
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from support.engines.toy_device import ToyDevice, plain
from tandem.kernels.batch import PAGE_TOKENS
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.engine.scheduler import Scheduler
from tandem.workers.kv_cache.manager import KVCacheManager
from tandem.workers.protocol.messages import Request
from tandem.workers.protocol.step import Step
from tandem.workers.speculative.speculator import Speculator


class ToyEngine:
    def __init__(self, pages, host_pages, *, snapshots=0, disk=None, parallel=1, chunk=256, disk_bytes=1 << 30, **more):
        self.config = config = EngineConfig(
            parallel=parallel,
            prefill_chunk=chunk,
            reuse_prefixes=True,
            snapshots=snapshots,
            host_pages=host_pages,
            cache_disk=None if disk is None else "disk",
            cache_disk_bytes=disk_bytes,
            **more,
        )
        self.device, self.steps = ToyDevice(snapshots), []
        self.device.disk = {} if disk is None else disk
        manager = KVCacheManager(config, pages * PAGE_TOKENS, self.device.on_disk)
        self.offloader, self.scheduler = manager.offloader, Scheduler(config, manager, Speculator(config, None))

    def serve(self, *prompts, max_tokens=1, **fields):
        """Run the prompts together, check their outputs, and return how many tokens of each were cached."""
        requests = [Request(id=i, prompt=prompt, max_tokens=max_tokens, **fields) for i, prompt in enumerate(prompts)]
        outputs, in_flight = [[] for _ in requests], deque()

        def finish(scheduled, sampled):
            for output in self.scheduler.update_from_output(scheduled, sampled):
                outputs[output.id].append(output)

        def launch(scheduled):
            self.steps.append(step := scheduled.step)
            if step.pausable:
                while in_flight:
                    finish(*in_flight.popleft())
                self.device.run(replace(step, spans=[]))
                for _ in range(30):
                    if inside := self.scheduler.schedule():
                        finish(inside, launch(inside))
                self.scheduler.end_pause()
                step = Step(True, step.spans)
            return self.device.run(step)

        for request in requests:
            self.scheduler.add(request)
        for _ in range(5000):
            if self.scheduler.idle and not in_flight:
                break
            if self.offloader.is_reading and not in_flight:
                self.offloader.run_transfers(self.run_transfers)
            if scheduled := self.scheduler.schedule():
                in_flight.append((scheduled, launch(scheduled)))
            if in_flight and (not scheduled or len(in_flight) == 2):
                finish(*in_flight.popleft())
        assert [[token for output in each for token in output.tokens] for each in outputs] == [*map(plain, requests)]
        return [each[0].cached for each in outputs]

    def run_transfers(self, step):
        self.steps.append(step)
        return self.device.apply(step)

    def save(self, seconds=60):
        plan = SimpleNamespace(engine_config=self.config, page_bytes=1, snapshot_bytes=1)
        self.offloader.save(plan, seconds, self.device.apply)


def chat(name, pages):
    return [name] * (pages * PAGE_TOKENS + 10)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    rounds=st.lists(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 900)), min_size=1, max_size=3), max_size=7),
    pages=st.integers(16, 24),
    host_pages=st.sampled_from([1, 3, 9, 20, 60]),
    snapshots=st.sampled_from([0, 1, 4]),
    has_disk=st.booleans(),
    parallel=st.integers(1, 3),
    max_tokens=st.sampled_from([1, 70]),
    random=st.randoms(),
)
def test_no_order_of_evictions_restarts_and_damaged_files_changes_an_output(
    rounds, pages, host_pages, snapshots, has_disk, parallel, max_tokens, random
):
    options = dict(snapshots=snapshots, disk={} if has_disk else None, parallel=parallel)
    options |= random.choice([{}, dict(chunk=512, decode_share=0.5, int8_prefill=True)])
    engine = ToyEngine(pages, host_pages, **options)
    for prompts in rounds:
        engine.serve(*([1000 * name + i for i in range(length)] for name, length in prompts), max_tokens=max_tokens)
        if random.random() < 0.3:
            engine.save()
            engine = ToyEngine(pages, host_pages, **options)
        engine.device.damaged |= {key for key in engine.device.disk if random.random() < 0.05}


@pytest.mark.parametrize("snapshots", [0, 4])
def test_two_chats_swap_places_although_ram_cannot_hold_both(snapshots):
    engine = ToyEngine(104, 130, snapshots=snapshots)
    assert [engine.serve(chat(name, 100))[0] for name in (1, 2, 1, 2, 1)] == [0, 0, 6400, 6400, 6400]


def test_ram_that_is_too_small_keeps_the_start_of_a_prefix():
    engine = ToyEngine(41, 24)
    assert 16 * 64 <= [engine.serve(chat(name, 40))[0] for name in (1, 2, 1)][-1] <= 24 * 64


@pytest.mark.parametrize("snapshots", [0, 2])
def test_a_prefix_that_is_larger_than_ram_comes_back_from_disk(snapshots):
    engine = ToyEngine(41, 7, snapshots=snapshots, disk={})
    assert [engine.serve(chat(name, 40))[0] for name in (1, 2, 3, 4, 1)] == [0, 0, 0, 0, 2560]
    assert engine.serve(chat(2, 40), cache_salt="other") == engine.serve(chat(3, 40), cache_prompt=False) == [0]


def test_a_file_that_some_rank_cannot_read_ends_the_prefix_until_it_is_written_again():
    engine = ToyEngine(41, 7, disk={})
    engine.serve(chat(1, 40))
    engine.save()
    engine = ToyEngine(41, 7, disk=engine.device.disk)
    engine.device.damaged = {list(engine.device.disk)[20]}
    assert [engine.serve(chat(name, 40))[0] for name in (1, 2, 3, 1)] == [20 * 64, 0, 0, 40 * 64]


def test_steps_wait_for_no_copy_while_prompts_and_replies_evict_a_full_cache():
    engine = ToyEngine(100, 100)
    for name in (1, 2, 3):
        engine.serve(chat(name, 40))
    engine.serve(chat(4, 30), max_tokens=300)
    assert {transfer.kind for step in engine.steps for transfer in step.transfers} == {"store_async"}


@pytest.mark.parametrize(("options", "seconds"), [(dict(disk_bytes=25), 60), ({}, 0)])
def test_a_save_that_lacks_room_or_time_keeps_the_newest_prefix(options, seconds):
    engine = ToyEngine(100, 22, disk={}, **options)
    engine.serve(chat(1, 20))
    engine.serve(chat(2, 20))
    engine.save(seconds)
    assert len(engine.device.disk) == 22
    assert ToyEngine(100, 22, disk=engine.device.disk).serve(chat(1, 20), chat(2, 20)) == [128, 1280]


@pytest.mark.parametrize("restart", [False, True])
def test_an_edit_in_the_middle_of_a_chat_recomputes_at_most_8192_tokens_before_it(restart):
    """The first multiple of 8,192 falls in a reply, the second in a prompt, and later turns follow both."""
    engine, tokens = ToyEngine(600, 64, snapshots=8, disk={}, chunk=2000), []
    for added, max_tokens in [(8185, 20), *[(1500, 1)] * 9]:
        tokens += [7] * added
        engine.serve(tokens, max_tokens=max_tokens)
        tokens += plain(Request(id=0, prompt=tokens, max_tokens=max_tokens))
    if restart:
        engine.save()
        engine = ToyEngine(600, 64, snapshots=8, disk=engine.device.disk, chunk=2000)
    for edited in (16500, 16300, 8200):
        assert edited - 8192 < engine.serve([*tokens[:edited], 9, *tokens[edited:][:300]])[0] <= edited


@pytest.mark.parametrize("snapshots", [0, 4])
def test_a_stream_goes_on_while_a_long_prefix_is_read_from_disk(snapshots):
    engine = ToyEngine(210, 300, snapshots=snapshots, disk={})
    engine.serve(chat(1, 200))
    engine.save()
    engine = ToyEngine(210, 300, snapshots=snapshots, disk=engine.device.disk, parallel=2)
    engine.scheduler.add(Request(id=0, prompt=[5], max_tokens=100))
    step = engine.scheduler.schedule()
    engine.scheduler.update_from_output(step, engine.device.run(step.step))
    engine.scheduler.add(Request(id=1, prompt=chat(1, 200), max_tokens=1))
    kinds, outputs = "", []
    while not any(each.id == 1 for each in outputs):
        if step := engine.scheduler.schedule():
            kinds += "p" if step.step.prefill else "d"
            outputs = engine.scheduler.update_from_output(step, engine.device.run(step.step))
        else:
            kinds += "r"
            engine.offloader.run_transfers(engine.device.apply)
    assert kinds == "rd" * 7 + "p" and outputs[0].cached == engine.offloader.read_tokens == 200 * 64


@pytest.mark.parametrize(
    ("length", "chunk", "ends"),
    [
        (8192, 8192, [1, 8128, 8192]),
        (8400, 8192, [1, 8192, 8400]),
        (17000, 8192, [1, 8192, 16384, 16960, 17000]),
        (9000, 2048, [1, 2049, 4097, 6145, 8192, 8960, 9000]),
    ],
)
def test_an_int8_prefill_has_the_same_chunks_with_and_without_snapshots(length, chunk, ends):
    for snapshots in (0, 4):
        engine = ToyEngine(300, 0, snapshots=snapshots, chunk=chunk, int8_prefill=True)
        engine.serve([3] * length)
        assert [span.end for step in engine.steps for span in step.spans] == ends
