"""The device benchmarks on this GPU: timed at full size on a card, and tiny on the emulator."""

import contextlib

from benchmarks.device.bench import Bench
from benchmarks.device.suites import SUITES
from benchmarks.device.trace import Trace
from tests.emulated_gpu.card import card
from tests.gpu.device import IS_EMULATED, prepare


def run_suite(name):
    prepare()
    emulated = Bench(tiny=True, timed=False, tracer=counted, in_child=prepare)
    yield from SUITES[name].run(emulated if IS_EMULATED else Bench())


@contextlib.contextmanager
def counted():
    trace, activity = Trace(), card.new_activity()
    yield trace
    trace.operations, trace.syncs = activity.launches.total(), activity.syncs
    trace.kernels = activity.kernels.copy()
