"""The check that an ingress's health rests on."""

import asyncio
import contextlib
from collections import Counter
from math import inf

import pytest

from cluster.config.settings import parse_config
from cluster.ingress.gateway import TICK_S, Gateway
from tests.support.views import worker_info
from workers.protocol.messages import CacheEvents, Report, WorkerLoad

pytestmark = pytest.mark.slow


def stop_the_mailbox(gateway):
    gateway._mailbox.close()


def break_the_ticker(gateway):
    gateway._dispatcher.on_tick = lambda _: 1 / 0


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [(stop_the_mailbox, "mailbox has stopped"), (break_the_ticker, "division by zero")],
)
def test_a_gateway_fails_its_check_once_a_part_of_it_has_stopped(fault, symptom):
    async def run():
        gateway = Gateway(parse_config({"model": "none"}), "127.0.0.1")
        try:
            await asyncio.sleep(TICK_S)
            gateway.check()  # it has no worker, which is no reason to replace it
            fault(gateway)
            await asyncio.sleep(2 * TICK_S)
            with pytest.raises(Exception, match=symptom):
                gateway.check()
        finally:
            gateway.close()

    asyncio.run(run())


@contextlib.contextmanager
def hearing_from_one_worker_of_two(has_served):
    with contextlib.closing(Gateway(parse_config({"model": "none"}), "127.0.0.1")) as gateway:
        gateway._mailbox.send = lambda *_: None
        gateway.add_worker(worker_info("first", "decode"), None, has_served)
        send_snapshot(gateway, "first")
        gateway.expect(Counter(decode=2))
        yield gateway


def send_snapshot(gateway, name):
    snapshot = Report([], WorkerLoad(), CacheEvents({}, is_snapshot=True))
    gateway._on_message(worker_info(name, "decode").address, snapshot)


async def is_healthy_after_a_tick(gateway):
    await asyncio.sleep(1.1 * TICK_S)  # timers fire in order, however late
    return gateway.healthy


@pytest.mark.parametrize("has_served", [False, True])
def test_a_gateway_is_healthy_only_once_it_knows_every_workers_cache(monkeypatch, has_served):
    async def run():
        with hearing_from_one_worker_of_two(has_served) as gateway:
            assert not await is_healthy_after_a_tick(gateway)
            gateway.add_worker(worker_info("second", "decode"), None, has_served)
            assert not await is_healthy_after_a_tick(gateway)
            send_snapshot(gateway, "second")
            assert await is_healthy_after_a_tick(gateway)

    monkeypatch.setattr("cluster.ingress.gateway.JOIN_WAIT_S", inf)
    asyncio.run(run())


@pytest.mark.parametrize("has_served", [False, True])
def test_only_a_running_service_is_joined_without_a_missing_worker(monkeypatch, has_served):
    async def run():
        with hearing_from_one_worker_of_two(has_served) as gateway:
            assert not await is_healthy_after_a_tick(gateway)
            monkeypatch.setattr("cluster.ingress.gateway.JOIN_WAIT_S", 0)
            assert await is_healthy_after_a_tick(gateway) == has_served

    monkeypatch.setattr("cluster.ingress.gateway.JOIN_WAIT_S", inf)
    asyncio.run(run())
