import random
from itertools import pairwise

import pytest

from kvtransfer.messages import Address
from workers.protocol.links import HEARTBEAT_S, SILENCE_S, Disconnected, Links

A, B = (Address(name, "", b"") for name in "ab")


class Pair:
    def __init__(self):
        self.wire, self.now_s = [], 0.0
        self.heard = {A: [], B: []}
        self.links = {
            me: Links(
                me,
                lambda *mail: self.wire.append(mail),
                lambda _, m, me=me: self.heard[me].append(m),
            )
            for me in (A, B)
        }

    def pass_time(self, seconds, arrives=lambda: True):
        for _ in range(round(seconds / HEARTBEAT_S)):
            self.now_s += HEARTBEAT_S
            wire, self.wire = self.wire, []
            for to, envelope in wire:
                if arrives():
                    self.links[to].receive(envelope, self.now_s)
            for links in self.links.values():
                links.tick(self.now_s)


def test_a_quiet_link_stays_up():
    pair = Pair()
    pair.links[A].send(B, "hello", 0)
    pair.pass_time(10 * SILENCE_S)
    assert pair.heard == {A: [], B: ["hello"]}


def test_both_ends_learn_that_a_last_message_was_lost():
    pair = Pair()
    pair.links[A].send(B, "first", 0)
    pair.links[A].send(B, "lost", 0)
    pair.wire.pop()
    pair.pass_time(4 * HEARTBEAT_S)
    assert pair.heard == {A: [Disconnected()], B: ["first", Disconnected()]}


def test_a_silent_peer_is_forgotten():
    pair = Pair()
    pair.links[A].send(B, "hello", 0)
    pair.pass_time(SILENCE_S + 1, arrives=lambda: False)
    assert (pair.heard[A], pair.links[A].peers) == ([Disconnected()], {})


@pytest.mark.parametrize("seed", range(30))
def test_no_gap_goes_unannounced_and_the_link_heals(seed):
    rng, pair = random.Random(seed), Pair()
    for number in range(100):
        pair.links[A].send(B, number, pair.now_s)
        if rng.random() < 0.1:
            rng.shuffle(pair.wire)
        pair.pass_time(rng.choice([0, 0, 1, 7]), arrives=lambda: rng.random() < 0.9)
    pair.pass_time(2 * SILENCE_S)
    pair.links[A].send(B, 100, pair.now_s)
    pair.pass_time(1)
    heard = pair.heard[B]
    assert heard[-1] == 100
    assert all(Disconnected() in (a, b) or b == a + 1 for a, b in pairwise(heard))
