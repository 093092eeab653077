"""Tests of how a process claims GPU memory, with a stand-in for torch's caching allocator."""

import weakref
from types import SimpleNamespace

import pytest
import torch

from tandem.placement.schema.devices import GIB, MIB
from tandem.workers.device import devices

FIRST, SECOND = torch.device("cuda:0"), torch.device("cuda:1")


class Block:
    pass


class Allocator:
    """As in torch, a freed block stays reserved until `empty_cache`, which acts on every GPU."""

    def __init__(self, monkeypatch, largest_block=16 * GIB, capacity=16 * GIB):
        self._largest_block, self._capacity, self._blocks = largest_block, capacity, []
        monkeypatch.setattr(torch, "empty", self._empty)
        monkeypatch.setattr(torch.cuda, "empty_cache", self._empty_cache)
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: sum(self.sizes(device)))

    def sizes(self, device):
        return [size for owner, size, _ in self._blocks if owner == device]

    def _empty(self, size, dtype, device):
        if size > min(self._largest_block, self._capacity - sum(self.sizes(device))):
            raise torch.OutOfMemoryError("CUDA out of memory")
        block = Block()
        self._blocks.append((device, size, weakref.ref(block)))
        return block

    def _empty_cache(self):
        self._blocks = [each for each in self._blocks if each[2]()]


def test_the_weights_get_one_block_where_that_is_allowed(monkeypatch):
    allocator = Allocator(monkeypatch)
    devices.take_memory(FIRST, 13 * GIB)
    assert allocator.sizes(FIRST) == [13 * GIB]


def test_a_refused_block_is_taken_in_parts(monkeypatch):
    allocator = Allocator(monkeypatch, largest_block=4 * GIB)
    devices.fill_pools({SECOND: 9 * GIB})
    assert sum(allocator.sizes(SECOND)) == 9 * GIB
    devices.take_memory(FIRST, 13 * GIB + 1)
    assert (len(allocator.sizes(FIRST)), sum(allocator.sizes(FIRST))) == (4, 13 * GIB + 1)


def test_memory_that_is_not_there_is_still_an_error(monkeypatch):
    Allocator(monkeypatch, capacity=12 * GIB)
    with pytest.raises(torch.OutOfMemoryError):
        devices.take_memory(FIRST, 13 * GIB)


def test_filling_a_second_gpus_pool_keeps_the_firsts(monkeypatch):
    allocator = Allocator(monkeypatch)
    devices.fill_pools({FIRST: 2 * GIB, SECOND: 3 * GIB})
    assert (allocator.sizes(FIRST), allocator.sizes(SECOND)) == ([2 * GIB], [3 * GIB])


@pytest.mark.parametrize(
    ("left_mib", "settings", "taken_mib"),
    [(120, "", [40, 172, 900]), (290, "", [40, 300, 596]), (901, "", []), (120, "expandable_segments:True", [])],
)
def test_only_idle_blocks_of_this_stream_are_taken_and_one_piece_is_left(left_mib, settings, taken_mib, monkeypatch):
    def segment(*free_mib, **fields):
        blocks = [dict(size=size * MIB, state="inactive") for size in free_mib]
        blocks.append(dict(size=GIB, state="active_allocated"))
        return dict(device=0, stream=0, segment_pool_id=(0, 0), blocks=blocks) | fields

    others = segment(999, device=1), segment(999, stream=7), segment(999, segment_pool_id=(0, 1))
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: [segment(900, 2, 40), segment(300), *others])
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(torch, "empty", lambda size, **_: size / MIB)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
    assert devices.take_idle_memory(FIRST, left_mib * MIB) == taken_mib
