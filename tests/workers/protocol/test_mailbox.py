import queue

import msgspec
import pytest
import zmq

from workers.protocol.mailbox import Mailbox
from workers.protocol.messages import Abort, ToWorker


@pytest.fixture
def pair():
    mail = queue.Queue()
    boxes = [Mailbox(name, "127.0.0.1", ToWorker, lambda *m: mail.put(m)) for name in "ab"]
    yield *boxes, mail
    for box in boxes:
        box.close()


def test_messages_arrive_in_order_with_their_sender(pair):
    sender, receiver, mail = pair
    messages = [Abort(str(number)) for number in range(3000)]
    for message in messages:
        sender.send(receiver.address, message)
    assert [mail.get(timeout=60) for _ in messages] == [(sender.address, m) for m in messages]


def test_nothing_is_delivered_without_the_key(pair):
    sender, receiver, mail = pair
    sender.send(msgspec.structs.replace(receiver.address, key=zmq.curve_keypair()[0]), Abort("x"))
    with pytest.raises(queue.Empty):
        mail.get(timeout=0.5)
    sender.send(receiver.address, Abort("y"))
    assert mail.get(timeout=60)[1] == Abort("y")
