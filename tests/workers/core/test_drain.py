"""Which ingress evacuates a leaving worker's cache."""

import pytest

from kvtransfer.outbox import Outbox
from tests.support.scripted_worker import A, B
from workers.core.drain import Drain
from workers.protocol.messages import HotPrefix

PREFIXES = [HotPrefix(bytes(16), 1, 1.0)]


@pytest.mark.parametrize(
    ("end", "passed_on"), [("on_dismissed", []), ("on_ingress_lost", PREFIXES)]
)
def test_the_second_ingress_takes_over_only_if_the_first_is_lost(end, passed_on):
    drain = Drain("w", outbox := Outbox(), lambda: PREFIXES)
    drain.on_claim(A)
    drain.on_claim(B)
    assert [(to, sent.prefixes) for to, sent in outbox.take().messages] == [(A, PREFIXES)]
    getattr(drain, end)(A)
    assert [(to, sent.prefixes) for to, sent in outbox.take().messages] == [(B, passed_on)]
    assert not drain.is_dismissed_by([B])
