"""Memory that one process of a plan reads from another."""

import pytest
import torch

from support.emulator import EmulatedKernels
from support.tiny import dequantised, random_blocks
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.quant.tensor import QuantTensor
from tandem.workers.device import host_memory
from tandem.workers.protocol.messages import SamplingParams
from tandem.workers.protocol.step import NewSequence, PageTableUpdate, Step, TokenSpan
from tandem.workers.runner.model_runner import TargetStates
from tandem.workers.speculative.hidden_states import HiddenStateReceiver, HiddenStateSender


@pytest.mark.parametrize("make", [lambda: CpuKernels(1), EmulatedKernels], ids=["cpu", "cuda, emulated"])
def test_a_matrix_over_anothers_bytes_keeps_its_scale(make):
    kernels, data = make(), random_blocks("NVFP4", 24, 1088)
    packed = kernels.packed(kernels.matrix([QuantTensor(FORMATS["NVFP4"], torch.from_numpy(data), 0.25)]))
    borrowed = kernels.matrix_from_packed(
        packed, QuantTensor(FORMATS["NVFP4"], torch.from_numpy(data).to("meta"), 0.25)
    )
    assert kernels.packed(borrowed).data_ptr() == packed.data_ptr()
    rows = kernels.embed(borrowed, torch.arange(24, dtype=torch.int32), 0)
    torch.testing.assert_close(rows, torch.from_numpy(dequantised("NVFP4", data)) / 4, rtol=2e-3, atol=1e-4)


def test_shared_memory_is_attached_only_by_its_own_token():
    shared, address = host_memory.share(100)
    host_memory.attach(address)[7] = 3
    assert shared[7] == 3
    with pytest.raises(OSError, match="other memory"):
        host_memory.attach(address._replace(token=bytes(16)))
    with pytest.raises(OSError, match="not shared memory"):
        host_memory.attach(address._replace(path="/proc/self/exe"))


@pytest.mark.parametrize("reachable", [True, False])
def test_features_reach_the_drafter_in_the_message_until_it_has_mapped_their_memory(reachable):
    feed, outlet, in_message = (
        HiddenStateSender(torch.zeros(0, 6), 4),
        HiddenStateReceiver(torch.device("cpu"), torch.float32),
        [],
    )
    for features in torch.arange(36.0).view(2, 3, 6):
        feed.put(Step(True, [TokenSpan(0, 0, [1, 2, 3])]), TargetStates(torch.tensor([1, 2, 3]), features))
        parcel = feed.take(outlet.shared)
        if not reachable:
            parcel.address = parcel.address._replace(token=bytes(16))
        ((_, seen),) = outlet.open(parcel)
        assert seen.features.equal(features)
        in_message.append(parcel.data is not None)
    assert in_message == [True, not reachable]


def test_a_drafter_that_missed_steps_is_told_each_slots_sampling_and_pages():
    feed, old, new = (
        HiddenStateSender(torch.zeros(0, 6), 4),
        NewSequence(0, 5, SamplingParams(seed=1)),
        NewSequence(0, 9, SamplingParams(seed=2)),
    )
    row = TargetStates(torch.ones(1), torch.zeros(1, 6))
    feed.put(Step(True, [TokenSpan(0, 0, [1])], [old], [PageTableUpdate(0, 0, [4, 5, 6])]), row)
    feed.drop(Step(True, [TokenSpan(0, 0, [1])], [new], [PageTableUpdate(0, 0, [7]), PageTableUpdate(0, 1, [8])]))
    seen = Step(False, [TokenSpan(0, 1, [1])], [], [PageTableUpdate(0, 2, [9])])
    feed.put(seen, row)
    assert feed.take(False).steps == [Step(True, [], [new], [PageTableUpdate(0, 0, [7, 8])]), seen]
    assert feed.take(False).steps == []


def test_steps_are_not_joined_across_a_page_that_changes_hands():
    """In one pass, the ended sequence's row could be written after the new owner's."""
    feed, rows = HiddenStateSender(torch.zeros(0, 6), 4), TargetStates(torch.ones(2), torch.zeros(2, 6))
    feed.put(Step(False, [TokenSpan(0, 63, [1]), TokenSpan(1, 0, [1])], [], [PageTableUpdate(1, 0, [5])]), rows)
    feed.put(
        Step(False, [TokenSpan(0, 64, [1])], [], [PageTableUpdate(0, 1, [5])]),
        TargetStates(*(each[:1] for each in rows)),
    )
    assert len(list(HiddenStateReceiver(torch.device("cpu"), torch.float32).open(feed.take(False)))) == 2
