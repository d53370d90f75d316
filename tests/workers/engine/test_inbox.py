import threading
from contextlib import closing

import pytest

from workers.core.events import Urgency
from workers.engine.inbox import Inbox


def test_only_urgent_events_are_handled_during_a_step():
    handled, flushed = [], threading.Event()
    with closing(Inbox(flushed.set)) as inbox:
        inbox.put(lambda: handled.append("ordinary"))
        inbox.put(lambda: handled.append("urgent"), Urgency.URGENT)
        assert not flushed.wait(0.05)
        with inbox:
            assert flushed.wait(60)
        assert handled == ["urgent"]
        inbox.handle_queued()
        assert handled == ["urgent", "ordinary"]


def test_a_step_ends_only_after_the_event_in_hand_and_raises_its_error():
    began, may_end = threading.Event(), threading.Event()

    def fail_slowly():
        began.set()
        may_end.wait()
        raise OSError("the transport failed")

    inbox = Inbox(lambda: None)
    with closing(inbox), pytest.raises(OSError, match="transport"), inbox:
        inbox.put(fail_slowly, Urgency.URGENT)
        assert began.wait(60)
        threading.Timer(0.05, may_end.set).start()
