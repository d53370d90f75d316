"""The worker core on a scripted device."""

import msgspec

from kvtransfer.cache_specs import attention_spec
from kvtransfer.layout import Layout, PoolId
from kvtransfer.messages import Address, Process
from kvtransfer.prompt import Prompt
from tests.support.chunks import sampling_always
from workers.core.worker import Environment, WorkerCore
from workers.protocol.capacity import TARGET, Capacity
from workers.protocol.messages import Generate, ToIngress
from workers.protocol.requests import (
    Request,
)

A, B = Address("a", "", b""), Address("b", "", b"")
POOL, BLOCK = PoolId(TARGET, attention_spec(None)), 4


class Worker:
    def __init__(self, blocks=4000, batch_tokens=4096, sequences=256, **limits):
        capacity = Capacity(BLOCK, {POOL: blocks}, {TARGET: batch_tokens}, sequences, **limits)
        env = Environment(b"", Process("host", 1), lambda _: False, lambda: 0.0)
        self.core = WorkerCore("d", Layout("float32", BLOCK, (POOL,), {}), capacity, env)

    def submit(self, id, prompt, max_tokens=50, ingress=A, kind=Request, **options):
        request = kind(id, Prompt(prompt), max_tokens, **options)
        self.core.on_message(ingress, Generate(request, {i: [] for i in range(request.n)}))

    def step(self, result=lambda step: sampling_always(5, step)):
        step = self.core.scheduler.schedule()
        self.core.on_step(result(step), 0.01)
        return step

    def reports(self):
        """By ingress, as they would come off the wire."""
        sent = self.core.take_outbox().messages
        return {
            to: msgspec.msgpack.decode(msgspec.msgpack.encode(m), type=ToIngress) for to, m in sent
        }
