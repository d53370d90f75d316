"""Drives a whole engine, from the request's message to the report with its token."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from multiprocessing.connection import Connection
from unittest import mock

import msgspec

from benchmarks.device.roofline import StepLoad
from kvtransfer.messages import Address
from kvtransfer.prompt import Prompt
from workers.config.errors import StartupError
from workers.config.settings import RankResources, WorkerConfig
from workers.core.scheduler.step import Step, StepResult
from workers.engine.engine import Engine
from workers.engine.startup import load_rank
from workers.protocol.capacity import TARGET
from workers.protocol.mailbox import Mailbox
from workers.protocol.messages import Abort, Generate, ToIngress
from workers.protocol.requests import BeamRequest, Request, SamplingParams

GREEDY = SamplingParams()
WARM_UP_STEPS = 3
STALL_S = 120  # with no step to run, while a request is open


class Driver:
    """Steps an engine on this thread. Its reports go to a mailbox in the same process."""

    def __init__(self, config: WorkerConfig, threads: int = 1) -> None:
        loaded = load_rank(config, RankResources(threads=threads, memory=1))
        self.backend = loaded.backend
        self.engine = Engine(loaded, "decode", "127.0.0.1")
        self._runner = loaded.runner
        self._ingress = Mailbox[ToIngress]("ingress", "127.0.0.1", ToIngress, lambda *_: None)
        self._ids = map(str, count())
        self._open_ids: list[str] = []
        self._random = random.Random(0)

    @property
    def kv_cache_tokens(self) -> int:
        capacity = self.engine.info.capacity
        blocks = min(n for pool, n in capacity.blocks.items() if pool.model == TARGET)
        return blocks * capacity.block_size

    def first_token_s(self, tokens: int, prefill_on: Address | None = None) -> float:
        """Of a prompt that no cache has seen."""
        prompt = self._new_prompt(tokens)
        start_s = time.perf_counter()
        self.submit(prompt, 1, GREEDY, prefill_on)
        self._run_until(self._generated(1))
        return time.perf_counter() - start_s

    @contextmanager
    def decoding(
        self,
        sequences: int,
        tokens: int,
        sampling: SamplingParams = GREEDY,
        alike: bool = False,
        beam_width: int = 1,
    ) -> Iterator[None]:
        """Within it, that many sequences decode after prompts of `tokens`, for as many again.

        Prompts that are `alike` share all but their ends, which lie all over a block.
        With a `beam_width` above 1, the sequences are the beams of searches.
        """
        prompts = [self._recurring_prompt(i, tokens) for i in range(sequences // beam_width)]
        size = self.engine.info.capacity.block_size
        for prompt in prompts[1:] if alike else ():
            prompt[:-size] = prompts[0][:-size]
            del prompt[tokens - self._random.randrange(size) :]
        for prompt in prompts:
            self.submit(prompt, tokens, sampling, beam_width=beam_width)
        self._run_until_decoding(sequences)
        yield
        self._abort_all()

    @contextmanager
    def fully_loaded(self, sequences: int, tokens: int) -> Iterator[Callable[[], None]]:
        """The steady state of that many clients, whose requests have `tokens` in and out.

        It starts with their outputs at evenly spread lengths, so that no ramp has to be waited out.
        Call the result before each tick, to replace the requests that have ended.
        """
        outputs = [index * tokens // sequences for index in range(sequences)]
        prompts = [self._recurring_prompt(i, tokens + done) for i, done in enumerate(outputs)]
        # Cached first, or the early ones would decode for as long as the others took to prefill.
        for prompt in prompts:
            self.submit(prompt, 1, GREEDY)
        self._run_until(self._generated(sequences))
        for prompt, done in zip(prompts, outputs, strict=True):
            self.submit(prompt, tokens - done, GREEDY)
        scheduler = self.engine.core.scheduler

        def refill() -> None:
            for _ in range(sequences - len(scheduler.running) - len(scheduler.waiting)):
                self.submit(self._new_prompt(tokens), tokens, GREEDY)

        self.engine.tick()  # which hands the requests to the scheduler, where `refill` counts them
        self.run_steps(WARM_UP_STEPS, refill)
        yield refill
        self._abort_all()

    @contextmanager
    def recording(self) -> Iterator[list[StepLoad]]:
        """The list gains the load of each step as it is launched."""
        loads: list[StepLoad] = []
        launch = self._runner.launch

        def record_and_launch(step: Step) -> Callable[[], StepResult]:
            loads.append(load_of(step))
            return launch(step)

        with mock.patch.object(self._runner, "launch", record_and_launch):
            yield loads

    def run_steps(
        self, steps: int, before_tick: Callable[[], None] | None = None
    ) -> list[StepLoad]:
        """Launches this many. That can take more ticks, since drafts wait for the last result."""
        with self.recording() as loads:
            while len(loads) < steps:
                if before_tick:
                    before_tick()
                if not self.engine.tick():
                    raise RuntimeError(f"the requests ended after {len(loads)} of {steps} steps")
        return loads

    def step_s(self, steps: int) -> float:
        """The mean of this many ticks, with nothing recorded. Without drafts, each is one step."""
        start_s = time.perf_counter()
        for _ in range(steps):
            stepped = self.engine.tick()
            assert stepped
        return (time.perf_counter() - start_s) / steps

    def close(self) -> None:
        self._ingress.close()
        self.engine.close()

    def _new_prompt(self, tokens: int) -> list[int]:
        return self._random.choices(range(self.engine.info.limits.vocab_size), k=tokens)

    def _recurring_prompt(self, index: int, tokens: int) -> list[int]:
        """It starts the same for the same `index`, so the prefix cache spares later set-ups."""
        source = random.Random(f"prompt {index}")
        return source.choices(range(self.engine.info.limits.vocab_size), k=tokens)

    def submit(
        self,
        prompt: list[int],
        max_tokens: int,
        sampling: SamplingParams,
        prefill_on: Address | None = None,
        adapter: str = "",
        beam_width: int = 1,
    ) -> None:
        seeded = msgspec.structs.replace(sampling, seed=self._random.getrandbits(32))
        kind, id = BeamRequest if beam_width > 1 else Request, next(self._ids)
        request = kind(id, Prompt(prompt, adapter=adapter), max_tokens, seeded, n=beam_width)
        outputs: dict[int, list[int]] = {choice: [] for choice in range(beam_width)}
        self._open_ids.append(request.id)
        self.engine.deliver(self._ingress.address, Generate(request, outputs, prefill_on))

    def _abort_all(self) -> None:
        while self._open_ids:
            self.engine.deliver(self._ingress.address, Abort(self._open_ids.pop()))
        while self.engine.tick():
            pass

    def _generated(self, tokens: int) -> Callable[[], bool]:
        goal = self.engine.status.generated_tokens + tokens
        return lambda: self.engine.status.generated_tokens >= goal

    def _run_until_decoding(self, sequences: int) -> None:
        status = self.engine.core.status
        self._run_until(lambda: status().sequences == sequences and not status().queued_tokens)
        self.run_steps(WARM_UP_STEPS)

    def _run_until(self, condition: Callable[[], bool]) -> None:
        stepped_s = time.monotonic()
        while not condition():
            if self.engine.tick():
                stepped_s = time.monotonic()
            elif time.monotonic() - stepped_s > STALL_S:
                raise RuntimeError(f"the engine has had no step to run for {STALL_S} s")
            else:
                self.engine.wait()


def load_of(step: Step) -> StepLoad:
    if not (batch := step.batch):
        return StepLoad(0, 0, 0, 0, 0, 0, 0)
    pairs = (batch.ends - batch.starts) * (batch.starts + batch.ends + 1) // 2
    sampled_rows = len(step.samples or ()) + len(step.top_k or ()) + len(step.logits_requests)
    drafts = step.drafts.counts.tolist() if step.drafts else [0]
    sizes = len(batch), batch.num_rows, int(batch.ends.sum()), int(pairs.sum())
    return StepLoad(*sizes, sampled_rows, sum(drafts), max(drafts))


def serve_prefills(parent: Connection, config: WorkerConfig) -> None:
    """Sends the parent its address, or the reason why it cannot start."""
    try:
        engine = Engine(load_rank(config, RankResources(memory=1)), "prefill", "127.0.0.1")
    except StartupError as error:
        parent.send(error)
    else:
        parent.send(engine.info.address)
        engine.run()
