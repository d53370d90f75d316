"""Roles that follow the load: on scripted reports, and then on replayed traffic."""

from random import Random

import pytest
from msgspec.structs import replace

from cluster.cli.simulate.report import summarize
from cluster.cli.simulate.run import replay
from cluster.cli.simulate.scenario import Scenario
from cluster.cli.simulate.timing import Timing
from cluster.ingress.planner import FIRST_DECODER_S, Planner, Targets
from cluster.routing.router import Router
from tests.support.traffic import phases
from tests.support.views import worker_info
from workers.protocol.messages import CacheEvents, Report, WorkerLoad

TARGETS = Targets(ttft_s=2, tbt_s=0.05)
IDLE = WorkerLoad()
LONG_QUEUE = WorkerLoad(queued_tokens=500_000)
SLOW_STEPS = WorkerLoad(sequences=100, last_step_s=0.1)
# A slow model, so that few requests fill a cluster and a replay is short.
SLOW_MODEL = {"timing": Timing(step_ms=40, token_us=128, stream_us=2000), "tbt_target_s": 0.08}


class Cluster:
    """A planner and its router, whose workers each report the load that is set for their role."""

    def __init__(self, prefillers, decoders, **loads):
        self.router = Router("auto")
        self.planner = Planner(self.router, TARGETS)
        self.loads = {"prefill": IDLE, "decode": IDLE} | loads
        self.views, self.roles, self.draining, self.now_s = {}, {}, set(), 0.0
        for role, names in ("prefill", prefillers), ("decode", decoders):
            for name in names:
                self.add(name, role)

    def add(self, name, role):
        self.views[name], self.roles[name] = self.router.add(worker_info(name, role)), role
        self.router.on_report(self.views[name], Report([], IDLE, CacheEvents({}, {}, True)))

    def kill(self, name):
        self.router.remove(self.views.pop(name))
        del self.roles[name]

    def run(self, seconds, deliver=True):
        sent = []
        for _ in range(round(seconds * 10)):
            self.now_s += 0.1
            for name, role in self.roles.items():
                load = replace(self.loads[role], role=role, draining=name in self.draining)
                self.router.on_report(self.views[name], Report([], load, None))
            orders = [(view.address.name, role) for view, role in self.planner.on_tick(self.now_s)]
            self.roles.update(orders if deliver else [])
            sent += orders
        return sent

    def first_order(self):
        for _ in range(300):
            if orders := self.run(0.1, deliver=False):
                return orders
        raise AssertionError("the planner did nothing")

    @property
    def decoders(self):
        return "".join(sorted(name for name, role in self.roles.items() if role == "decode"))


def test_an_idle_cluster_is_left_alone():
    assert Cluster("ab", "cd").run(60) == []


def test_workers_go_where_the_load_is_but_one_always_decodes():
    cluster = Cluster("ab", "cde", prefill=LONG_QUEUE)
    cluster.run(60)
    assert cluster.decoders == "c"
    cluster.loads = {"prefill": IDLE, "decode": SLOW_STEPS}
    cluster.run(60)
    assert cluster.decoders == "abcde"


def test_a_large_cluster_moves_many_workers_at_once():
    cluster = Cluster(
        [f"p{i}" for i in range(20)], [f"d{i}" for i in range(20)], prefill=LONG_QUEUE
    )
    assert len(cluster.first_order()) > 2


def test_nothing_moves_while_both_targets_are_missed():
    assert Cluster("ab", "cd", prefill=LONG_QUEUE, decode=SLOW_STEPS).run(120) == []


def test_requests_that_wait_for_their_prefill_are_no_load_on_decode():
    cluster = Cluster(
        "a", "bc", prefill=LONG_QUEUE, decode=WorkerLoad(sequences=900, last_step_s=0.011)
    )
    assert cluster.first_order() == [("c", "prefill")]


def test_prompts_that_wait_for_room_are_load_on_decode():
    full = WorkerLoad(queued_tokens=500_000, sequences=20, used_blocks=250, last_step_s=0.011)
    assert Cluster("a", "bc", decode=full).first_order() == [("a", "decode")]


@pytest.mark.parametrize("how", ["dies", "drains", "is cut off"])
def test_a_prefill_worker_is_promoted_at_once_when_the_last_decode_worker(how):
    cluster = Cluster("ab", "c", prefill=LONG_QUEUE)
    cluster.run(1)
    if how == "dies":
        cluster.kill("c")
    elif how == "drains":
        cluster.draining.add("c")
    else:
        cluster.router.on_disconnected(cluster.views["c"])
    assert cluster.run(0.1) == [("a", "decode")]
    assert cluster.run(30) == []


def test_a_cluster_that_is_starting_gets_a_while_for_its_first_decode_worker():
    cluster = Cluster("ab", "")
    assert cluster.run(FIRST_DECODER_S - 1) == []
    assert cluster.run(2) == [("a", "decode")]


def test_an_order_is_repeated_until_it_is_reported_and_no_other_is_given_meanwhile():
    cluster = Cluster("a", "bcd", prefill=LONG_QUEUE)
    (order,) = cluster.first_order()
    assert cluster.run(3.5, deliver=False) == [order] * 3
    cluster.kill(order[0])
    assert cluster.first_order() == [("d", "prefill")]


def test_a_late_order_that_takes_the_last_decode_worker_is_undone():
    cluster = Cluster("a", "bc", prefill=LONG_QUEUE)
    assert cluster.first_order() == [("c", "prefill")]
    cluster.kill("b")
    assert cluster.run(0.1, deliver=False) == [("c", "decode")]
    cluster.roles["c"] = "prefill"
    assert cluster.run(1.5) == [("c", "decode")]


@pytest.mark.parametrize("seed", range(5))
def test_two_planners_with_late_and_lost_orders_always_leave_a_decode_worker(seed):
    random = Random(seed)
    ingresses = [Cluster("a", "bcd", prefill=LONG_QUEUE) for _ in range(2)]
    roles, in_flight = dict(ingresses[0].roles), []
    for _ in range(400):
        for ingress in ingresses:
            if random.random() < 0.2:  # each hears of changes in its own time
                ingress.roles = dict(roles)
            in_flight += [order for order in ingress.run(0.1, False) if random.random() < 0.7]
        if in_flight and random.random() < 0.1:
            roles.update([in_flight.pop(random.randrange(len(in_flight)))])
        assert "decode" in roles.values()
    assert list(roles.values()).count("decode") == 1


def test_a_load_that_keeps_turning_is_followed_less_and_less():
    cluster, changes = Cluster("a", "bc"), []
    for _ in range(12):
        cluster.loads = {"prefill": LONG_QUEUE, "decode": IDLE}
        changes.append(len(cluster.run(15)))
        cluster.loads = {"prefill": IDLE, "decode": SLOW_STEPS}
        changes.append(len(cluster.run(15)))
    assert sum(changes[12:]) <= sum(changes[:12]) / 2


@pytest.mark.slow
@pytest.mark.parametrize("disaggregate", ["always", "auto"])
def test_adaptive_roles_beat_every_fixed_ratio_when_prompts_give_way_to_answers(disaggregate):
    rows = phases(0, (120, 3.8, 4000, 50), (120, 3.2, 200, 200))

    def met(prefill, **more):
        more |= {"prefill": prefill, "decode": 4 - prefill, "disaggregate": disaggregate}
        return summarize(replay(rows, Scenario(**SLOW_MODEL, **more)))["met_rate"]

    assert met(2, adaptive_roles=True) > max(map(met, range(4))) + 0.05


@pytest.mark.slow
def test_the_backlog_that_a_full_decode_worker_holds_back_does_not_grow_without_bound():
    rows = phases(0, (120, 6, 12_000, 150), (60, 5, 300, 400))
    scenario = Scenario(prefill=3, decode=1, disaggregate="always", kv_cache_tokens=400_000)
    assert summarize(replay(rows, scenario))["ttft_mean_s"] < 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "disaggregate", "rate", "prompt", "answer"),
    [
        (1, "auto", 1.5, 4000, 100),  # light
        (2, "always", 2.8, 4000, 80),  # between two ratios
        (3, "auto", 3.2, 4000, 70),
        (4, "always", 0.3, 20_000, 400),  # few and large
        (5, "auto", 4.0, 4000, 150),  # both targets missed
    ],
)
def test_a_steady_load_gets_few_changes(seed, disaggregate, rate, prompt, answer):
    scenario = Scenario(
        prefill=2, decode=2, adaptive_roles=True, disaggregate=disaggregate, **SLOW_MODEL
    )
    result = replay(phases(seed, (200, rate, prompt, answer)), scenario)
    assert summarize(result)["role_changes"] <= 4
