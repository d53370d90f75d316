"""The suites of benchmarks, in order of priority. Importing this does not import PyTorch."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.device.bench import Bench
from benchmarks.device.measurement import Measurement


@dataclass(frozen=True)
class Suite:
    """The measures that share one loaded model. It takes the whole device while it runs."""

    name: str  # also that of its function in `plans`
    summary: str

    def run(self, bench: Bench) -> Iterator[Measurement]:
        """Yields each measurement as soon as it is made."""
        plans = importlib.import_module("benchmarks.device.plans")
        yield from getattr(plans, self.name)(bench)


SUITES = {
    suite.name: suite
    for suite in [
        Suite("dense", "decode with each kind of sampling, first tokens and a full load"),
        Suite("fp8", "decode, a first token and a full load, with FP8 weights"),
        Suite("drafts", "the cost of a step that drafts with EAGLE-3 and verifies"),
        Suite("experts", "decode and a first token on a mixture of experts"),
        Suite("transfer", "a write of KV to another process, and a split request's first token"),
    ]
}
