import pytest

from kvtransfer.cache_specs import attention_spec
from kvtransfer.layout import PoolId
from kvtransfer.messages import Address, Done, Grant, Offer, Process, Stopped
from kvtransfer.outbox import Outbox
from kvtransfer.pins import Pins
from kvtransfer.sender import WRITE_TIMEOUT_S, Sender
from kvtransfer.transport import WriteEnded
from workers.core.cache.pool import BlockPool

FULL, SHORT, LONG = (PoolId("target", attention_spec(window)) for window in (None, 8, 64))
PEER = Address("decode", "nowhere", b"secret")


@pytest.fixture
def pools():
    pools = {id: BlockPool(id, 4) for id in (FULL, SHORT, LONG)}
    for pool in pools.values():
        for _ in range(4):
            pool.allocate()
    return pools


def pinned(pools):
    return [pool.status().pinned for pool in pools.values()]


def test_pins_are_per_window_counted_and_released_once(pools):
    pins, first, second = Pins(pools), "a", "b"
    blocks = {FULL: [0, 1, 2], SHORT: [2], LONG: [1, 2]}
    assert pins.pin(first, blocks) == blocks
    pins.pin(second, {SHORT: [2]})
    assert pinned(pools) == [3, 1, 2]
    for _ in range(2):
        pins.release(first)
        assert pinned(pools) == [0, 1, 0]
    pins.release(second)
    assert pinned(pools) == [0, 0, 0]


@pytest.fixture
def sending(pools):
    outbox = Outbox()
    sender = Sender(Process("here", 1), Pins(pools), outbox)
    sender.open("t", PEER)
    sender.stage("t", {FULL: {0: 3, 1: 2}, SHORT: {1: 0}})
    return sender, outbox


def test_only_granted_blocks_are_written_and_done_waits_for_the_write(pools, sending):
    sender, outbox = sending
    sender.finish("t")
    sender.on_grant(Grant("t", {FULL: {1: 7}, SHORT: {1: 9}}, b""))
    (write,) = outbox.writes
    assert (write.sources, write.destinations) == ({FULL: [2], SHORT: [0]}, {FULL: [7], SHORT: [9]})
    assert (outbox.messages, pinned(pools)) == ([], [2, 1, 0])
    sender.on_write_ended(WriteEnded(write.id, 100))
    assert (outbox.messages, pinned(pools)) == ([(PEER, Done("t", 100))], [0, 0, 0])


@pytest.mark.parametrize("error", [None, "reset"])
def test_stopping_waits_for_the_write_and_says_whether_bytes_may_still_arrive(
    pools, sending, error
):
    sender, outbox = sending
    sender.on_grant(Grant("t", {FULL: {0: 7}}, b""))
    sender.stop("t", "cancelled")
    assert (outbox.messages, pinned(pools)) == ([], [2, 1, 0])
    sender.on_write_ended(WriteEnded(outbox.writes[0].id, 0, error, may_still_arrive=bool(error)))
    ((_, stopped),) = outbox.messages
    assert (stopped.writes, pinned(pools)) == ("failed" if error else "ended", [0, 0, 0])


def test_offers_from_the_cache_all_follow_the_first_done_and_say_how_long_they_waited(pools):
    outbox, here, now_s = Outbox(), Process("here", 1), 0.0
    sender = Sender(here, Pins(pools), outbox, lambda: now_s)
    for transfer, cached_tokens in {"first": 0, "b": 16, "cold": 0, "c": 16}.items():
        sender.open(transfer, PEER)
        sender.offer(transfer, cached_tokens)
        if transfer != "cold":
            sender.finish(transfer)
    assert [offer.transfer for _, offer in outbox.take().messages] == ["first", "cold"]
    now_s = 2.0
    sender.on_grant(Grant("first", {}, b""))
    held = [Offer(transfer, here, 16, held_s=2.0) for transfer in "bc"]
    assert [message for _, message in outbox.messages] == [Done("first", 0, trailing_s=2.0), *held]


def test_a_write_that_hangs_loses_its_pins_and_is_never_called_done(pools, sending):
    sender, outbox = sending
    sender.on_grant(Grant("t", {FULL: {0: 7}}, b""))
    sender.finish("t")
    assert [sender.on_tick(100.0 + s) for s in (0, WRITE_TIMEOUT_S, WRITE_TIMEOUT_S + 1)] == [
        [],
        [],
        ["t"],
    ]
    assert pinned(pools) == [0, 0, 0]
    sender.on_write_ended(WriteEnded(outbox.writes[0].id, 100))
    assert [stopped.writes for _, stopped in outbox.messages] == ["stuck", "ended"]


def test_a_grant_that_cannot_be_filled_is_never_called_done(sending):
    sender, outbox = sending
    sender.on_grant(Grant("t", {LONG: {0: 7}}, b""))
    sender.finish("t")
    assert [type(message) for _, message in outbox.messages] == [Stopped]


def test_an_address_keeps_its_key_out_of_logs():
    assert f"{PEER} {PEER!r}" == "decode decode"
