import queue
import threading

import pytest

from tandem.workers.drafters.ngram import NgramDrafter
from tandem.workers.drafters.remote import Answer, Question, RemoteDrafter
from tandem.workers.engine.step import Arrival, Ask
from tandem.workers.link import Doorway, Link, Rendezvous
from tandem.workers.messages import Sampling

ARRIVAL = Arrival(0, 1, Sampling())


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
    drafter.begin(ARRIVAL)
    drafter.observe(0, tokens)
    assert drafter.propose(Ask([], {0: 5})) == {0: draft}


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
def test_a_remote_drafters_answer_is_validated(answer, used):
    admitted = queue.Queue()
    doorway = Doorway("127.0.0.1", lambda role, link: admitted.put(link))
    far_end = Link.connect(
        Rendezvous(host="127.0.0.1", port=doorway.port, store_port=0, secret=doorway.secret), "draft"
    )
    drafter = RemoteDrafter(vocabulary_size=100, deadline=30)
    drafter.attach(admitted.get())
    drafter.begin(ARRIVAL)
    drafter.observe(0, [1])
    threading.Thread(target=lambda: (far_end.receive(Question), far_end.send(answer))).start()
    assert drafter.propose(Ask([], {0: 2})) == ({0: [5, 6]} if used else {})
