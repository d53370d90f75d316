"""Real engines that change their roles under open streams."""

import pytest

from kvtransfer.messages import Address
from tests.support.api import LocalServer, wait_until
from tests.support.models import prompt_of
from workers.protocol.messages import SetRole

pytestmark = pytest.mark.slow


def roles(rig):
    return [rig.dispatcher.router.workers[engine.info.address].role for engine in rig.engines]


def test_workers_swap_roles_with_their_streams_and_caches_kept(make_rig):
    rig, prompt = make_rig(), prompt_of(100)
    stream = rig.submit(prompt, 200)
    rig.until(lambda: stream.samples)
    for engine, role in (rig.p, "decode"), (rig.d, "prefill"):
        rig.dispatcher.outbox.send(engine.info.address, SetRole(role))
    rig.until(lambda: roles(rig) == ["decode", "prefill"])
    assert not stream.done
    later = rig.submit(prompt + prompt_of(50))
    rig.assert_same(stream, later)
    assert later.cached_tokens == 96 and rig.d.status.kv_bytes_sent > 0
    assert rig.d.status.generated_tokens < 100  # the stream has followed the role
    assert rig.d.status.generated_tokens + rig.p.status.generated_tokens == 206
    assert rig.dispatcher.stats.counts.migrations == 1
    rig.assert_clean()


def test_a_worker_heeds_one_planner(make_rig):
    rig = make_rig(prefill=None)
    rig.d.deliver(Address("another ingress", "", b""), SetRole("prefill"))
    rig.same(prompt_of(20))
    assert roles(rig) == ["decode"]


def test_the_planner_promotes_a_prefill_worker_when_the_last_decode_worker_is_lost(tiny):
    server = LocalServer(
        tiny("neo-24"), {"adaptive_roles": True, "ttft_target_s": 60, "tbt_target_s": 60}
    )
    try:
        server.assert_same(server.complete(prompt_of(40)))
        with server.pause:
            lost = server.engines.pop()
            lost.close()
        server.size = 1
        server.loop.call_soon_threadsafe(server.gateway.remove_worker, lost.info.address)
        wait_until(lambda: [worker["role"] for worker in server.workers()] == ["decode"])
        assert server.workers()[0]["id"].startswith("prefill") and server.is_healthy()
        server.assert_same(server.complete(prompt_of(40)))
    finally:
        server.close()
