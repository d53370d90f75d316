"""Each way out of quarantine, against a real writer in another process.

Once the receiver releases the blocks they are zeroed, as by their next owner, and must stay so.
"""

import signal
import subprocess
import sys
import time

import pytest

from kvtransfer.layout import Layout
from kvtransfer.messages import Address, Offer, Process, RequestPrefill, Stopped
from kvtransfer.outbox import Outbox
from kvtransfer.processes import is_alive_on_this_host, own_process
from kvtransfer.prompt import Prompt
from kvtransfer.receiver import MAX_QUARANTINE_S, Receiver
from tests.kvtransfer import endless_writer
from tests.support.api import wait_until

SENDER = Address("sender", "", b"")


class Target:
    """A real receiver and transport, as the destination of one transfer."""

    released = False

    def __init__(self, host, *flags):
        self.pool, self._events, self.transport = endless_writer.start("target", 0)
        self.outbox = Outbox()
        self.receiver = Receiver(self.transport.agent_metadata, is_alive_on_this_host, self.outbox)
        command = [
            sys.executable,
            "-m",
            endless_writer.__name__,
            self.transport.agent_metadata.hex(),
            *flags,
        ]
        self.writer = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.receiver.request(SENDER, RequestPrefill("t", Layout("", 1, (), {}), Prompt([])), self)
        self.receiver.on_message(Offer("t", Process(host, self.writer.pid), 0))
        assert self.writer.stdout.readline() == "written\n"

    def offered(self, offer):
        pass

    def reserve(self):
        return {}

    def fail(self, reason):
        pass

    def release(self):
        self.pool[:] = 0
        self.released = True

    def freeze_mid_write(self):
        self.pool[:] = 0
        while not self.pool[:, 0].any():
            pass
        self.writer.send_signal(signal.SIGSTOP)

    def tick(self, now_s=0.0):
        self.receiver.on_tick(now_s)
        if self.outbox.take().replace_agent:
            self.transport.replace_agent()
            self.receiver.on_agent_replaced(self._events.get(timeout=60).agent_metadata)
        return self.released

    def stays_clean(self):
        time.sleep(1)
        return not self.pool.any()


@pytest.fixture
def make_target(monkeypatch):
    targets = []

    def make(path, *flags):
        if path == "tcp":
            monkeypatch.setenv("UCX_TLS", "tcp")
        targets.append(Target("elsewhere" if path == "tcp" else own_process().host, *flags))
        return targets[-1]

    yield make
    for target in targets:
        target.writer.kill()
        target.writer.communicate()
        target.transport.close()


PATHS = pytest.mark.parametrize("path", ["one host", "tcp"])


@PATHS
def test_without_a_fence_a_frozen_writer_corrupts_the_next_owner(make_target, path):
    target = make_target(path)
    target.freeze_mid_write()
    target.release()
    target.writer.send_signal(signal.SIGCONT)
    wait_until(target.pool.any)


@PATHS
def test_the_senders_stopped_message_ends_the_quarantine(make_target, path):
    target = make_target(path, "--once")
    assert target.pool.all()
    target.receiver.cancel("t")
    assert not target.tick()
    target.receiver.on_message(Stopped("t", "cancelled"))
    assert target.released and target.stays_clean()


@PATHS
def test_a_killed_writers_bytes_never_arrive_after_the_release(make_target, path):
    target = make_target(path)
    target.freeze_mid_write()
    target.writer.kill()
    target.receiver.on_sender_lost(SENDER)
    wait_until(target.tick)
    assert target.stays_clean()


@pytest.mark.parametrize("frozen", [True, False])
def test_a_new_agent_shuts_out_a_live_writer_over_tcp(make_target, frozen):
    target = make_target("tcp")
    if frozen:
        target.freeze_mid_write()
    target.receiver.on_sender_lost(SENDER)
    wait_until(target.tick)
    target.writer.send_signal(signal.SIGCONT)
    assert "failed\n" in iter(target.writer.stdout.readline, "")
    assert target.stays_clean()
    assert target.writer.poll() is None


def test_on_one_host_only_the_writers_death_will_do(make_target):
    target = make_target("one host")
    target.freeze_mid_write()
    target.receiver.on_sender_lost(SENDER)
    assert not any(target.tick(now_s) for now_s in (0, MAX_QUARANTINE_S))
    assert target.outbox.fatal is None
    assert not target.tick(MAX_QUARANTINE_S + 1)
    assert "cannot be stopped" in target.outbox.fatal
    target.writer.kill()
    wait_until(target.tick)
    assert target.stays_clean()
