from collections import Counter

import pytest

from tests.support.dispatching import Cluster
from tests.support.models import prompt_of
from tests.support.views import FULL, WINDOW
from workers.links import Disconnected
from workers.protocol import Load, Subscribe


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
    cluster.store("p0", prompt, pools=[lost], present=False)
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


def test_a_stale_index_is_mended_by_a_snapshot():
    cluster, stale, fresh = Cluster(), prompt_of(200), prompt_of(200, seed=1)
    cluster.store("p2", stale)
    cluster.dispatcher.on_message(cluster.infos["p2"].address, Disconnected())
    assert cluster.sent() == [("p2", Subscribe())]
    assert cluster.place(stale)[0] == "p0"
    cluster.store("p2", fresh, is_snapshot=True)
    assert [cluster.place(p)[0] for p in (fresh, stale, fresh)] == ["p2", "p1", "p2"]
