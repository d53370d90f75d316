"""Requests that wait must not make each step of the running ones cost more."""

from kvtransfer.messages import Address, RequestPrefill
from kvtransfer.prompt import Prompt
from kvtransfer.tenant import Tenant
from tests.support.scripted_worker import A, Worker
from tests.support.spies import spy_on
from workers.core.cache.block_table import BlockTable
from workers.core.cache.manager import KVCacheManager
from workers.core.scheduler import displacement
from workers.core.scheduler.queue_scan import QueueScan
from workers.protocol.messages import Abort, Generate
from workers.protocol.requests import Request

PREFILL = Address("p", "", b"")


def calls_in_steps(worker, owner, method, steps, before_each=lambda _: None):
    with spy_on(owner, method) as spy:
        for step in range(steps):
            before_each(step)
            worker.step()
    return spy.call_count


def send(worker, id, prompt, prefill_on=None):
    worker.core.on_message(A, Generate(Request(id, prompt, 50), {0: []}, prefill_on))


def hand_offs_asked(worker):
    return sum(isinstance(sent, RequestPrefill) for _, sent in worker.core.take_outbox().messages)


def test_a_hand_off_that_waits_behind_another_does_not_look_up_its_prefix_in_each_step():
    worker = Worker(blocks=400)
    worker.submit("running", [1] * 8)
    send(worker, "first", Prompt([2] * 1000), PREFILL)
    send(worker, "second", Prompt([3] * 1000), PREFILL)
    for _ in range(3):
        worker.step()
    assert calls_in_steps(worker, KVCacheManager, "find_hit", 20) == 0
    assert hand_offs_asked(worker) == 1
    worker.core.on_message(A, Abort("first"))
    worker.step()
    assert hand_offs_asked(worker) == 1


def test_a_hand_off_is_asked_for_once_a_local_prefill_has_cached_enough_of_its_prefix():
    worker = Worker(blocks=400, batch_tokens=64)
    worker.submit("local", [1] * 1000)
    send(worker, "remote", Prompt([1] * 1000 + [2] * 20), PREFILL)
    worker.step()
    assert hand_offs_asked(worker) == 0
    for _ in range(10):
        worker.step()
    assert hand_offs_asked(worker) == 1 and worker.core.scheduler.backlog().tokens


def test_requests_that_wait_for_an_adapters_slot_are_passed_as_one():
    worker = Worker(adapters=("a", "b"), adapter_slots=1)
    send(worker, "running", Prompt([1] * 8, adapter="a"))
    for number in range(300):
        send(worker, f"waiting {number}", Prompt([2] * 8, adapter="ba"[number % 2]))
    worker.step()
    assert calls_in_steps(worker, QueueScan, "_visit", 10) == 10
    send(worker, "base", Prompt([3] * 8))
    worker.step()
    assert [group.request.id for group in worker.core.scheduler.running] == ["running", "base"]


def test_a_search_for_victims_that_fails_is_repeated_the_less_the_more_it_reads(monkeypatch):
    monkeypatch.setattr(displacement, "SEARCHED_TOKENS_PER_STEP", 100)
    worker = Worker(blocks=250)
    for number in range(10):  # they share their prompt, so preempting them frees next to nothing
        worker.submit(f"agent {number}", [1] * 400, 30, tenant=Tenant(1))
    for _ in range(3):
        worker.step()
    worker.submit("large", [2] * 640, 1, tenant=Tenant(2))
    scheduler = worker.core.scheduler

    def start_or_end_a_sequence(_):
        scheduler.slots.version += 1

    def tables_read(steps):
        return calls_in_steps(worker, BlockTable, "unshared_blocks", steps, start_or_end_a_sequence)

    assert tables_read(1) > 0
    assert tables_read(10) == 0
    assert tables_read(15) > 0
    assert not scheduler.preemptions
