"""A sender closes its connections to a lost peer, since they keep the peer's GPU pools mapped."""

import pytest

from kvtransfer.messages import Grant
from tests.support.models import prompt_of
from workers.protocol.links import Disconnected


def connections(engine):
    """How many each rank has."""
    return [len(rank.transport.connections) for rank in (engine, *engine.followers)]


@pytest.mark.parametrize("tp_size", [1, 2])
def test_news_of_a_death_closes_every_ranks_connections(make_rig, monkeypatch, tp_size):
    monkeypatch.setattr("workers.protocol.links.SILENCE_S", float("inf"))
    rig = make_rig(prefill={"tp_size": tp_size})
    rig.same(prompt_of(100))
    assert connections(rig.p) == [1] * tp_size
    rig.kill(rig.d)
    rig.until(lambda: connections(rig.p) == [0] * tp_size)


def test_a_write_granted_just_before_the_loss_leaves_no_connection(make_rig, monkeypatch):
    rig = make_rig()
    on_message, grants = rig.p._on_message, []

    def hold_grants(peer, message):
        if isinstance(message, Grant):
            grants.append(message)
        else:
            on_message(peer, message)

    monkeypatch.setattr(rig.p, "_on_message", hold_grants)
    rig.submit(prompt_of(20))
    rig.until(lambda: grants and rig.p.status.prefilled_tokens)
    rig.paused = {rig.d}
    monkeypatch.setattr("workers.protocol.links.SILENCE_S", float("inf"))
    on_message(rig.d.info.address, grants[0])
    on_message(rig.d.info.address, Disconnected())
    rig.until(lambda: rig.p.status.kv_bytes_sent)
    rig.until(lambda: connections(rig.p) == [0])
