import queue
import threading

import pytest
import torch

from tandem.workers.distributed.channel import Channel, ChannelServer, Rendezvous
from tandem.workers.drafters.ngram import NgramDrafter
from tandem.workers.protocol.messages import SamplingParams
from tandem.workers.protocol.step import DraftRequest, NewSequence, Step, TokenSpan
from tandem.workers.runner.model_runner import TargetStates
from tandem.workers.speculative.hidden_states import HiddenStateSender
from tandem.workers.speculative.remote import Answer, Question, RemoteDrafter

ARRIVAL = NewSequence(0, 1, SamplingParams())


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1], []),
        ([1, 2, 3, 4], []),
        ([1, 2, 3, 4, 5, 6, 7, 8, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 7, 7, 7, 7, 7, 2, 3, 8, 1, 2, 3], [7, 7, 7, 7, 7]),  # the longer match, not the later
        ([1, 2, 1, 2, 1, 2], [1, 2, 1, 2, 1]),
        ([256, 512, 0, 9, 1, 2], []),  # the bytes of (1, 2) occur across token boundaries
    ],
)
def test_ngram_lookup(tokens, draft):
    drafter = NgramDrafter()
    drafter.add_sequence(ARRIVAL)
    drafter.append_tokens(0, tokens)
    assert drafter.propose(DraftRequest([], {0: 5})) == {0: draft}


@pytest.mark.parametrize(
    ("answer", "used"),
    [
        (Answer(1, {0: [5, 6]}), True),
        (Answer(7, {0: [5, 6]}), False),
        (Answer(1, {0: [5, 6, 7]}), False),
        (Answer(1, {0: [100]}), False),
        (Answer(1, {0: [-1]}), False),
        (Answer(1, {3: [5]}), False),
        ("rubbish", False),
    ],
)
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_remote_drafters_answer_is_validated(answer, used, on_gpu):
    admitted = queue.Queue()
    doorway = ChannelServer("127.0.0.1", lambda role, link: admitted.put(link))
    far_end = Channel.connect(
        Rendezvous(host="127.0.0.1", port=doorway.port, store_port=0, secret=doorway.secret), "draft"
    )
    drafter = RemoteDrafter(vocabulary_size=100, deadline=30, on_gpu=on_gpu)
    drafter.attach(admitted.get())
    drafter.add_sequence(ARRIVAL)
    drafter.append_tokens(0, [1])
    threading.Thread(target=lambda: (far_end.receive(Question), far_end.send(answer))).start()
    assert drafter.propose(DraftRequest([], {0: 2})) == ({0: [5, 6]} if used else {})


def test_a_drafter_maps_the_feed_before_any_features_travel():
    """Inside a message, a prompt's chunk would hold the leader up, and make the drafter late."""
    admitted, questions = queue.Queue(), []
    doorway = ChannelServer("127.0.0.1", lambda role, link: admitted.put(link))
    far_end = Channel.connect(
        Rendezvous(host="127.0.0.1", port=doorway.port, store_port=0, secret=doorway.secret), "draft"
    )

    def answer():
        while not (questions and questions[-1].ask):
            questions.append(far_end.receive(Question))
            far_end.send(Answer(questions[-1].step, {}, shares_memory=True))

    drafter = RemoteDrafter(100, HiddenStateSender(torch.zeros(0, 6), 4), deadline=30)
    drafter.attach(admitted.get())
    threading.Thread(target=answer, daemon=True).start()
    drafter.on_step(Step(True, [TokenSpan(0, 0, [1])]), TargetStates(torch.ones(1), torch.ones(1, 6)))
    drafter.propose(DraftRequest([], {0: 2}))
    assert questions[-1].parcel.tokens == [1] and not any(each.parcel.data for each in questions)


def test_the_features_of_a_long_rest_are_handed_over_when_the_engine_idles():
    admitted, handed = queue.Queue(), []
    doorway = ChannelServer("127.0.0.1", lambda role, link: admitted.put(link))
    far_end = Channel.connect(
        Rendezvous(host="127.0.0.1", port=doorway.port, store_port=0, secret=doorway.secret), "draft"
    )

    def answer():
        while len(handed) < 2:
            question = far_end.receive(Question)
            handed.append(len(question.parcel.tokens))
            far_end.send(Answer(question.step, {}, shares_memory=True))

    drafter = RemoteDrafter(100, HiddenStateSender(torch.zeros(0, 6), 256), deadline=30)
    drafter.attach(admitted.get())
    threading.Thread(target=answer, daemon=True).start()
    for start in (0, 50):
        drafter.on_step(Step(True, [TokenSpan(0, start, [1] * 50)]), TargetStates(torch.ones(50), torch.ones(50, 6)))
        drafter.catch_up()
    assert handed == [0, 100]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_drafter_that_is_late_twice_is_warned_of(monkeypatch, caplog, on_gpu):
    monkeypatch.setenv("TANDEM_DRAFT_DEADLINE", "0.01")
    admitted, drafter = queue.Queue(), RemoteDrafter(vocabulary_size=100, on_gpu=on_gpu)
    doorway = ChannelServer("127.0.0.1", lambda role, link: admitted.put(link))
    far_end = Channel.connect(
        Rendezvous(host="127.0.0.1", port=doorway.port, store_port=0, secret=doorway.secret), "draft"
    )
    drafter.attach(link := admitted.get())
    assert drafter.propose(DraftRequest([], {})) == {} and not caplog.text
    far_end.send(Answer(far_end.receive(Question).step, {}))
    link.ready(None)
    assert drafter.propose(DraftRequest([], {})) == {} and "took over 0.01 s again" in caplog.text
