"""The check that an ingress's health rests on."""

import asyncio

import pytest

from cluster.config import parse_config
from cluster.gateway import TICK_S, Gateway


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
