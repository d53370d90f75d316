"""Times a whole engine, from the request's message to the report with its token."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from multiprocessing.connection import Connection

import msgspec
from torch.profiler import ProfilerActivity, profile

from kvtransfer.messages import Address
from workers.assembly import assemble
from workers.config import Share, WorkerConfig
from workers.engine import Engine
from workers.mailbox import Mailbox
from workers.protocol import Abort, Generate, ToIngress
from workers.request import Request, SamplingParams

GREEDY = SamplingParams()
RUNS = 5


class Driver:
    """Steps an engine on this thread. Its reports go to a mailbox in the same process."""

    def __init__(self, config: WorkerConfig) -> None:
        self.engine = Engine(assemble(config, Share(memory=1)), "decode", "127.0.0.1")
        self._ingress = Mailbox[ToIngress]("ingress", "127.0.0.1", ToIngress, lambda *_: None)
        self._ids = map(str, count())
        self._random = random.Random(0)

    def first_token_s(self, tokens: int, prefill_on: Address | None = None) -> float:
        times_s = []
        for _ in range(RUNS + 1):
            message = self._generate(tokens, 1, GREEDY, prefill_on)
            start_s = time.perf_counter()
            self.engine.deliver(self._ingress.address, message)
            self._run_until(self._generated(1))
            times_s.append(time.perf_counter() - start_s)
        return statistics.median(times_s[1:])

    @contextmanager
    def decoding(
        self, sequences: int, tokens: int, sampling: SamplingParams = GREEDY, alike: bool = False
    ) -> Iterator[None]:
        """Within it, each tick is one step of that many sequences.

        Prompts that are `alike` share all but their ends, which lie all over a block.
        """
        messages = [self._generate(tokens, tokens, sampling) for _ in range(sequences)]
        size = self.engine.info.capacity.block_size
        for message in messages[1:] if alike else ():
            prompt = message.request.prompt
            prompt[:-size] = messages[0].request.prompt[:-size]
            del prompt[tokens - self._random.randrange(size) :]
        for message in messages:
            self.engine.deliver(self._ingress.address, message)
        status = self.engine.core.status
        self._run_until(lambda: status().sequences == sequences and not status().queued_tokens)
        self._run_until(self._generated(3 * sequences))
        yield
        for message in messages:
            self.engine.deliver(self._ingress.address, Abort(message.request.id))
        while self.engine.tick():
            pass

    def step_s(self, steps: int) -> float:
        start_s = time.perf_counter()
        for _ in range(steps):
            stepped = self.engine.tick()
            assert stepped
        return (time.perf_counter() - start_s) / steps

    def busy_share(self, steps: int) -> float:
        """The part of the time in which the GPU runs a kernel or a copy."""
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            self.step_s(steps)
        spans = sorted(
            (event.time_range.start, event.time_range.end)
            for event in trace.events()
            if event.device_type.name == "CUDA"
        )
        busy, reached = 0.0, spans[0][0]
        for start, end in spans:
            busy += max(0, end - max(start, reached))
            reached = max(reached, end)
        return float(busy / (reached - spans[0][0]))

    def close(self) -> None:
        self._ingress.close()
        self.engine.close()

    def _generate(
        self,
        tokens: int,
        max_tokens: int,
        sampling: SamplingParams,
        prefill_on: Address | None = None,
    ) -> Generate:
        prompt = self._random.choices(range(self.engine.info.limits.vocab_size), k=tokens)
        seeded = msgspec.structs.replace(sampling, seed=self._random.getrandbits(32))
        return Generate(Request(next(self._ids), prompt, max_tokens, seeded), {0: []}, prefill_on)

    def _generated(self, tokens: int) -> Callable[[], bool]:
        goal = self.engine.status.generated_tokens + tokens
        return lambda: self.engine.status.generated_tokens >= goal

    def _run_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if not self.engine.tick():
                self.engine.wait()


def serve_prefills(parent: Connection, config: WorkerConfig) -> None:
    engine = Engine(assemble(config, Share(memory=1)), "prefill", "127.0.0.1")
    parent.send(engine.info.address)
    engine.run()
