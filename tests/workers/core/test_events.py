import pytest

from kvtransfer.messages import Cancel, Grant
from workers.core.events import EventQueue, Urgency, urgency_of
from workers.protocol.links import Disconnected

KINDS = {"o": Urgency.ORDINARY, "u": Urgency.URGENT, "b": Urgency.BARRIER}


def queue_of(names):
    events = EventQueue()
    for name in names.split():
        events.put(name, KINDS[name[0]])
    return events


def pop_all(events):
    return " ".join(events.pop() for _ in range(len(events)))


@pytest.mark.parametrize(
    ("arrived", "handled"),
    [("o1 u1 o2 u2", "u1 u2 o1 o2"), ("o1 u1 b1 u2 o2 u3", "u1 o1 b1 u2 o2 u3")],
)
def test_urgent_events_overtake_all_but_barriers(arrived, handled):
    assert pop_all(queue_of(arrived)) == handled


def test_urgent_events_keep_their_order_after_a_barrier_has_gone():
    events = queue_of("b1 u1")
    events.pop()
    events.put("u2", Urgency.URGENT)
    assert not events.has_urgent and pop_all(events) == "u1 u2"
    events.put("u3", Urgency.URGENT)
    assert events.has_urgent


def test_a_grant_overtakes_a_cancel_but_not_a_lost_link():
    messages = Grant("t", {}, b""), Cancel("t"), Disconnected()
    assert [*map(urgency_of, messages)] == [Urgency.URGENT, Urgency.ORDINARY, Urgency.BARRIER]
