"""The groups of work, most informative first. Each runs in a process of its own."""

import math
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks.device.suites import SUITES

TESTS = Path(__file__).parents[1]


class Group(NamedTuple):
    name: str
    kind: Literal["compile", "list", "checks", "benchmark"]
    target: str = ""  # the path of its tests, or the name of its suite
    needs_kernels: bool = False
    needs_whole_gpu: bool = False
    # With no case ended and nothing measured for this long, it is taken to hang.
    max_silence_s: float = 150

    @property
    def uses_gpu(self):
        return self.kind in ("checks", "benchmark")


def _checks(name, needs_kernels=True, needs_whole_gpu=False):
    return Group(name, "checks", str(TESTS / f"test_{name}.py"), needs_kernels, needs_whole_gpu)


def _benchmark(suite):
    return Group(f"benchmark {suite}", "benchmark", suite, True, True, max_silence_s=240)


GROUPS = [
    Group("compile", "compile", max_silence_s=math.inf),
    # So that the report can count the cases that were never reached.
    Group("list", "list", str(TESTS)),
    # These run while the kernels compile.
    _checks("runtime", needs_kernels=False),
    _checks("float32", needs_kernels=False),
    _checks("ipc", needs_kernels=False, needs_whole_gpu=True),
    _checks("attention"),
    _checks("engine"),
    _checks("overlap"),
    _checks("models"),
    _checks("ranks"),
    _checks("fp8_cache"),
    _checks("tree_attention"),
    _checks("memory", needs_whole_gpu=True),
    *map(_benchmark, SUITES),
]
