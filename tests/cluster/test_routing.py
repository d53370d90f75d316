from collections import Counter
from itertools import count

import pytest

from cluster.dispatcher import Dispatcher, Failure
from cluster.routing.router import Router
from tests.support.models import prompt_of
from tests.support.views import FULL, WINDOW, worker_info
from workers.cache.hashing import block_hashes
from workers.protocol import CacheEvents, Load, PeerLost, Report, Subscribe
from workers.request import Output, Request, Sample

IDS = map(str, count())


class Cluster:
    def __init__(self, prefill=3, decode=2, disaggregate="auto"):
        self.dispatcher = Dispatcher(Router(disaggregate))
        self.events = []
        names = [f"p{i}" for i in range(prefill)] + [f"d{i}" for i in range(decode)]
        self.infos = {n: worker_info(n, "prefill" if n[0] == "p" else "decode") for n in names}
        for name, info in self.infos.items():
            self.dispatcher.add_worker(info)
            self.report(name, events=CacheEvents(0, {}, is_snapshot=True))
        self.sent()

    def sent(self):
        return [(to.name, message) for to, message in self.dispatcher.outbox.take().messages]

    def report(self, name, outputs=(), load=None, events=None):
        report = Report(list(outputs), load or Load(), events)
        self.dispatcher.on_message(self.infos[name].address, report)

    def store(self, name, prompt, number=1, pools=(FULL, WINDOW), present=True, **options):
        hashes = dict.fromkeys(block_hashes(prompt, "", 16), present)
        self.report(name, events=CacheEvents(number, dict.fromkeys(pools, hashes), **options))

    def place(self, prompt, finish=True, salt=""):
        request = Request(next(IDS), prompt, 8, salt=salt)
        self.dispatcher.submit(request, self.events.append)
        ((decode, message),) = self.sent()
        if finish:
            self.report(decode, [Output(request.id, 0, [Sample(1)], "length", 0)])
        return message.prefill_on and message.prefill_on.name, decode


def test_a_request_follows_its_cached_prefix_in_both_roles():
    cluster, prefix = Cluster(), prompt_of(160)
    cluster.store("p2", prefix)
    cluster.store("d1", prefix)
    assert {cluster.place(prefix + prompt_of(50, seed)) for seed in range(6)} == {("p2", "d1")}
    assert len({cluster.place(prefix + prompt_of(50), salt="other") for _ in range(6)}) > 1


@pytest.mark.parametrize("lost", [FULL, WINDOW])
def test_a_hit_must_hold_in_every_window(lost):
    cluster, prompt = Cluster(), prompt_of(200)
    cluster.store("p0", prompt)
    cluster.store("p0", prompt, number=2, pools=[lost], present=False)
    cluster.store("p1", prompt[:64])
    assert {cluster.place(prompt)[0] for _ in range(4)} == {"p1"}


@pytest.mark.parametrize("finish", [False, True], ids=["a burst", "one at a time"])
def test_new_requests_spread_before_any_report(finish):
    cluster = Cluster()
    places = [cluster.place(prompt_of(100, seed), finish) for seed in range(60)]
    assert Counter(name for place in places for name in place) == {
        **dict.fromkeys(["p0", "p1", "p2"], 20),
        **dict.fromkeys(["d0", "d1"], 30),
    }


def test_a_long_queue_outweighs_a_hit():
    cluster, prompt = Cluster(prefill=2), prompt_of(200)
    cluster.store("p0", prompt)
    cluster.report("p0", load=Load(queued_tokens=5000))
    assert cluster.place(prompt)[0] == "p1"


@pytest.mark.parametrize(
    ("mode", "splits"), [("auto", [0, 1, 0]), ("always", [1, 1, 1]), ("never", [0, 0, 0])]
)
def test_when_to_split(mode, splits):
    cluster = Cluster(decode=1, disaggregate=mode)
    cluster.store("d0", prompt_of(300))
    assert [bool(cluster.place(prompt_of(n))[0]) for n in (10, 100, 300)] == splits


def test_a_gap_in_the_events_is_mended_by_a_snapshot():
    cluster, stale, fresh = Cluster(), prompt_of(200), prompt_of(200, seed=1)
    cluster.store("p2", stale)
    assert cluster.sent() == []
    cluster.store("p2", [], number=3)
    assert cluster.sent() == [("p2", Subscribe())]
    cluster.store("p2", fresh, number=3, is_snapshot=True)
    assert [cluster.place(p)[0] for p in (fresh, stale, fresh)] == ["p2", "p0", "p2"]


def test_losing_a_decode_worker_ends_its_requests_and_tells_its_peers():
    cluster = Cluster(prefill=1, decode=1)
    cluster.place(prompt_of(100), finish=False)
    cluster.dispatcher.remove_worker(cluster.infos["d0"].address)
    assert cluster.events == [Failure("worker d0 was lost")]
    assert cluster.sent() == [("p0", PeerLost(cluster.infos["d0"].address))]
