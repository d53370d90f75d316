"""Nodes are cut off, slowed, lost and added under load, and no surviving stream changes."""

import os
import subprocess
import sys
import time

import pytest

from tests.load.deployment import KEY, assert_all_right, eventually
from tests.load.traffic import Traffic, make_calls
from workers.links import SILENCE_S

REQUESTS = 500
DELAY_S = 0.02
is_long = pytest.mark.skipif(not os.environ.get("BATON_LONG_LOAD"), reason="set BATON_LONG_LOAD")


class Scenario:
    """Two ingresses, a prefill worker and two decode workers, on four nodes."""

    def __init__(self, deployment):
        values = {"decode": {"replicas": 2}, "ingress": {"replicas": 2}}
        deployment.install(
            values, prefill=["prefill"], decode=["decode"], both=["decode", "ingress"]
        )
        self.urls = [deployment.healthy_api_on(node).url for node in ("head", "both")]
        eventually(lambda: len(deployment.api.workers()) == 3)
        self.deployment, self.hosts = deployment, deployment.nodes.hosts
        self.traffic = Traffic(self.urls, KEY, deployment.answer_alone(make_calls()), REQUESTS)
        self._start_s = time.monotonic()

    def note(self, event):
        ended = len(self.traffic.outcomes)
        print(f"After {time.monotonic() - self._start_s:.1f} s and {ended} requests: {event}")

    def let_pass(self, requests):
        goal = len(self.traffic.outcomes) + requests
        eventually(lambda: len(self.traffic.outcomes) >= goal)

    def wait_until_kv_moves(self, node):
        def moved():
            worker = eventually(lambda: self.deployment.worker_on(node))
            return worker["kv_bytes_sent"] + worker["kv_bytes_received"]

        before = moved()
        eventually(lambda: moved() > before)
        self.note(f"KV moves at {node}")

    def partition(self, node):
        self.wait_until_kv_moves(node)
        self.hosts[node].link.is_cut = True
        time.sleep(SILENCE_S + 1)
        eventually(lambda: not self.deployment.worker_on(node))
        self.let_pass(40)
        self.note(f"{node} has been cut off, and is healed")
        self.hosts[node].link.is_cut = False
        self.wait_until_kv_moves(node)

    def kill_the_node_with_both(self):
        self.wait_until_kv_moves("both")
        self.traffic.abandon(self.urls[1])
        self.hosts["both"].power_off()
        self.note("a node with a decode worker and an ingress is killed")
        self.let_pass(40)

    def assert_ends_well(self):
        assert_all_right(self.traffic)
        assert len(self.traffic.outcomes) >= REQUESTS
        self.deployment.api.wait_until_clean()
        self.note("every pool is clean")


def test_streams_outlive_partitions_a_delay_a_lost_node_and_a_new_one(deployment):
    scenario, hosts, worker_on = Scenario(deployment), deployment.nodes.hosts, deployment.worker_on
    assert deployment.api.call("/status", headers={"Authorization": "Bearer another"})[0] == 401
    survivors = [worker_on(node)["id"] for node in ("prefill", "decode")]
    with scenario.traffic:
        deployment.nodes.start("new", "decode")
        scenario.partition("decode")
        scenario.partition("prefill")
        hosts["prefill"].link.delay_s = DELAY_S
        deployment.upgrade({"decode": {"replicas": 3}})
        scenario.wait_until_kv_moves("new")
        scenario.kill_the_node_with_both()
    scenario.assert_ends_well()
    assert [worker_on(node)["id"] for node in ("prefill", "decode")] == survivors
    carried_bytes = deployment.network.carried_bytes
    to_new = sum(size for (_, to), size in carried_bytes.items() if to == hosts["new"].ip)
    assert to_new > worker_on("new")["kv_bytes_received"] > 0

    command = [sys.executable, "-m", "tests.load", deployment.api.url, "--requests", "32"]
    subprocess.run(command, env=os.environ | {"BATON_API_KEY": KEY}, check=True, timeout=300)


@is_long
def test_what_ray_gives_up_on_is_replaced_and_a_node_that_is_stopped_drains(deployment):
    scenario, nodes = Scenario(deployment), deployment.nodes
    with scenario.traffic:
        scenario.kill_the_node_with_both()
        nodes.start("new", "decode", "ingress")
        scenario.wait_until_kv_moves("new")
        deployment.healthy_api_on("new").complete([1, 2, 3])

        lost = set(nodes.replicas("prefill"))
        nodes.start("spare", "prefill")
        nodes.hosts["prefill"].link.is_cut = True
        scenario.note("prefill is cut off")
        scenario.wait_until_kv_moves("spare")
        nodes.hosts["prefill"].link.is_cut = False
        scenario.let_pass(100)
        assert not lost & set(nodes.replicas("prefill"))

        nodes.stop("decode")
        scenario.note("decode has been stopped, as a deleted pod is")
        scenario.let_pass(40)
    scenario.assert_ends_well()
