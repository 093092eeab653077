"""Tests of the transfer of hidden states to the draft worker."""

import pytest
import torch

from tandem.workers.protocol.messages import SamplingParams
from tandem.workers.protocol.step import NewSequence, PageTableUpdate, Step, TokenSpan
from tandem.workers.runner.model_runner import TargetStates
from tandem.workers.speculative.hidden_states import HiddenStateReceiver, HiddenStateSender


@pytest.fixture
def sender():
    return HiddenStateSender(torch.zeros(0, 6), 4)


@pytest.fixture
def receiver():
    return HiddenStateReceiver(torch.device("cpu"), torch.float32)


def states(*tokens):
    return TargetStates(torch.tensor(tokens), torch.tensor(tokens).float()[:, None].repeat(1, 6))


@pytest.mark.parametrize("reachable", [True, False])
def test_hidden_states_travel_in_the_message_until_the_shared_buffer_is_mapped(sender, receiver, reachable):
    in_message = []
    for sent in (states(1, 2, 3), states(4, 5, 6)):
        sender.put(Step(True, [TokenSpan(0, 0, [0] * 3)]), sent)
        batch = sender.take(receiver.shared)
        if not reachable:
            batch.address = batch.address._replace(token=bytes(16))
        ((_, received),) = receiver.unpack(batch)
        assert received.hidden.equal(sent.hidden)
        in_message.append(batch.data is not None)
    assert in_message == [True, not reachable]


def test_a_drafter_that_missed_steps_gets_each_slots_sampling_params_and_pages(sender):
    old, new = NewSequence(0, 5, SamplingParams(seed=1)), NewSequence(0, 9, SamplingParams(seed=2))
    sender.put(Step(True, [TokenSpan(0, 0, [1])], [old], [PageTableUpdate(0, 0, [4, 5, 6])]), states(1))
    sender.drop(Step(True, [TokenSpan(0, 0, [1])], [new], [PageTableUpdate(0, 0, [7]), PageTableUpdate(0, 1, [8])]))
    step = Step(False, [TokenSpan(0, 1, [1])], [], [PageTableUpdate(0, 2, [9])])
    sender.put(step, states(1))
    assert sender.take(False).steps == [Step(True, [], [new], [PageTableUpdate(0, 0, [7, 8])]), step]
    assert sender.take(False).steps == []


def test_decode_steps_without_drafts_are_merged_sequence_by_sequence(sender, receiver):
    sender.put(Step(False, [TokenSpan(2, 7, [0]), TokenSpan(0, 3, [0])]), states(10, 20))
    sender.put(Step(False, [TokenSpan(2, 8, [0]), TokenSpan(0, 4, [0])]), states(11, 21))
    ((step, merged),) = receiver.unpack(sender.take(False))
    assert step == Step(True, [TokenSpan(2, 7, [0, 0]), TokenSpan(0, 3, [0, 0])])
    assert merged.tokens.tolist() == merged.hidden[:, 0].tolist() == [10, 11, 20, 21]


def test_steps_are_not_merged_if_a_page_passes_to_another_sequence(sender, receiver):
    """In one forward pass, the finished sequence's KV entry could be written after the new owner's."""
    sender.put(
        Step(False, [TokenSpan(0, 63, [1]), TokenSpan(1, 0, [1])], [], [PageTableUpdate(1, 0, [5])]), states(1, 1)
    )
    sender.put(Step(False, [TokenSpan(0, 64, [1])], [], [PageTableUpdate(0, 1, [5])]), states(1))
    assert len(list(receiver.unpack(sender.take(False)))) == 2
