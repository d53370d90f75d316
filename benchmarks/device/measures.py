"""The measures of one loaded model. Each is timed first, and then traced on further steps."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.device.bench import Bench
from benchmarks.device.child import child
from benchmarks.device.engine import GREEDY, WARM_UP_STEPS, Driver, serve_prefills
from benchmarks.device.measurement import Measurement
from benchmarks.device.roofline import Limits, Roofline, StepLoad
from benchmarks.device.shapes import Shape
from benchmarks.device.sizes import sizes_for
from kvtransfer.messages import Address
from workers.config.errors import StartupError
from workers.config.settings import WorkerConfig
from workers.protocol.requests import SamplingParams

SAMPLINGS = {
    "greedy": GREEDY,
    "temperature 1": SamplingParams(temperature=1),
    "top-p": SamplingParams(temperature=0.8, top_p=0.95),
    "top-p with a penalty": SamplingParams(temperature=0.8, top_p=0.95, repetition_penalty=1.1),
}
FULL_LOAD_KV_USAGE = 0.95  # at most, so that no request is preempted


class Measures:
    """`limits` is None if the bench is not timed."""

    def __init__(
        self,
        bench: Bench,
        shape: Shape,
        config: WorkerConfig,
        driver: Driver,
        limits: Limits | None,
    ) -> None:
        self._bench, self._sizes = bench, sizes_for(bench)
        self._shape, self._config, self._driver = shape, config, driver
        backend = driver.backend
        element_sizes = backend.weight_size(torch.bfloat16), backend.dtype.itemsize
        self._roofline = Roofline(shape, limits, *element_sizes) if limits else None

    def decode(
        self, sequences: int, sampling: str = "greedy", context_tokens: int | None = None
    ) -> Measurement:
        """With drafts it gives no rate of tokens, which would depend on how many are accepted."""
        driver, sizes = self._driver, self._sizes
        context = context_tokens or sizes.context_tokens
        result = self._new(f"decode, batch {sequences}, context {context:,}, {sampling}")
        if not self._has_room(result, sequences * self._decode_kv_tokens(sequences, context)):
            return result
        with driver.decoding(sequences, context, SAMPLINGS[sampling]):
            if self._bench.timed:
                time_s, loads = self._time_steps(result, sizes.timed_steps)
                if not self._shape.draft_vocab_size:
                    result.figures["output_tokens_per_s"] = _sampled_rows(loads) / time_s
            loads = self._trace(result, partial(driver.run_steps, sizes.traced_steps))
        if any(load.sequences != sequences for load in loads):
            raise RuntimeError(f"{result.name}: some steps lacked some of the sequences")
        if self._shape.draft_vocab_size:
            drafts = statistics.fmean(load.drafts for load in loads)
            result.figures["drafts_per_sequence"] = drafts / sequences
            result.note = "The cost of a step. Random weights give no rate of acceptance."
        elif self._shape.experts and sequences > 1 and self._bench.timed:
            result.note = "The share assumes that tokens choose their experts evenly."
        return result

    def first_token(self, tokens: int) -> Measurement:
        result = self._new(f"first token of {tokens:,}")
        if self._has_room(result, tokens + self._config.block_size):
            loads = self._prefill(result, tokens)
            if self._bench.timed:
                self._add_share(result, loads, result.figures["first_token_ms"] / 1e3)
        return result

    def split_first_token(self, tokens: int) -> Measurement:
        """The prompt is computed by a second process on the same device."""
        result = self._new(f"first token of {tokens:,}, split")
        with child(serve_prefills, self._config, first=self._bench.in_child) as worker:
            prefill_worker: Address | StartupError = worker.recv()
            if isinstance(prefill_worker, StartupError):
                result.not_run = f"a second worker cannot start: {prefill_worker}"
                return result
            with self._driver.recording() as unsplit_loads:
                self._driver.first_token_s(tokens)
            self._prefill(result, tokens, prefill_worker)
        if not self._driver.engine.status.kv_bytes_received:
            raise RuntimeError(f"{result.name}: no KV came from the prefill worker")
        if self._bench.timed:
            self._add_share(result, unsplit_loads, result.figures["first_token_ms"] / 1e3)
            result.figures["unsplit_ms"] = 1e3 * self._median_first_token_s(tokens)
        result.note = "The counts are the decode worker's."
        return result

    def full_load(self) -> Measurement:
        """A full batch in which each request that ends is replaced, so steps mix both phases."""
        driver, sizes, tokens = self._driver, self._sizes, self._sizes.context_tokens
        result = self._new(f"full load, {tokens:,} tokens in and out")
        if not self._has_room(result, 2 * tokens):
            return result
        mean_kv_tokens = 1.5 * tokens + self._config.block_size
        room = int(FULL_LOAD_KV_USAGE * driver.kv_cache_tokens / mean_kv_tokens)
        sequences = min(sizes.batch, room)
        with driver.fully_loaded(sequences, tokens) as refill:
            if self._bench.timed:
                time_s, loads = self._time_steps(result, sizes.timed_full_load_steps, refill)
                # The last row of a prompt is also the one that gives its first token.
                prompt_tokens = sum(load.tokens for load in loads) - _sampled_rows(loads)
                result.figures["output_tokens_per_s"] = _sampled_rows(loads) / time_s
                result.figures["prompt_tokens_per_s"] = prompt_tokens / time_s
            self._trace(result, partial(driver.run_steps, sizes.traced_steps, refill))
        result.figures["sequences"] = sequences
        return result

    def _new(self, measure: str) -> Measurement:
        return Measurement(f"{self._shape.name}: {measure}")

    def _has_room(self, result: Measurement, kv_tokens: int) -> bool:
        """If the pool is too small, `result` says so."""
        if kv_tokens > (room := self._driver.kv_cache_tokens):
            result.not_run = f"it needs {kv_tokens:,} tokens of KV, and the pool has {room:,}"
        return not result.not_run

    def _decode_kv_tokens(self, sequences: int, context: int) -> int:
        """What one sequence may reach, since the first decodes while the others are prefilled."""
        sizes = self._sizes
        prefill_steps = sequences * context // (sizes.prefill_tokens - sequences) + 1
        steps = prefill_steps + WARM_UP_STEPS + sizes.timed_steps + sizes.traced_steps
        return context + steps + self._config.block_size

    def _prefill(
        self, result: Measurement, tokens: int, prefill_on: Address | None = None
    ) -> list[StepLoad]:
        """Returns the steps of one prompt on this engine."""
        self._driver.first_token_s(tokens, prefill_on)  # a new size takes memory and picks kernels
        if self._bench.timed:
            result.figures["first_token_ms"] = 1e3 * self._median_first_token_s(tokens, prefill_on)
        return self._trace(result, partial(self._driver.first_token_s, tokens, prefill_on))

    def _median_first_token_s(self, tokens: int, prefill_on: Address | None = None) -> float:
        runs = range(self._sizes.timed_prefills)
        return statistics.median(self._driver.first_token_s(tokens, prefill_on) for _ in runs)

    def _time_steps(
        self, result: Measurement, steps: int, before_tick: Callable[[], None] | None = None
    ) -> tuple[float, list[StepLoad]]:
        """As many steps are in flight at the end as at the start, so no wait is needed."""
        start_s = time.perf_counter()
        loads = self._driver.run_steps(steps, before_tick)
        time_s = time.perf_counter() - start_s
        result.figures["step_ms"] = 1e3 * time_s / steps
        self._add_share(result, loads, time_s)
        return time_s, loads

    def _add_share(self, result: Measurement, loads: list[StepLoad], time_s: float) -> None:
        assert self._roofline
        least_s, result.limit = self._roofline.bound(loads)
        result.share = least_s / time_s

    def _trace(self, result: Measurement, work: Callable[[], object]) -> list[StepLoad]:
        with self._driver.recording() as loads, self._bench.tracer() as trace:
            work()
        result.add_trace(trace, len(loads), self._bench.timed)
        return loads


def _sampled_rows(loads: list[StepLoad]) -> int:
    return sum(load.sampled_rows for load in loads)
