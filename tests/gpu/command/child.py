"""The process of one group. It exits with 0 unless something failed that it could not record."""

import faulthandler
import json
import os
import signal
import sys
import threading
from dataclasses import asdict

from tests.gpu.command.groups import Group
from tests.gpu.command.journal import PASSED, SKIPPED, Journal
from tests.gpu.command.process import DUMP_STACKS
from workers.allocator import use_ipc_capable_allocator


def compile_kernels(group, journal):
    os.nice(10)  # the checks that need no kernel are running meanwhile
    from tests.gpu import device, kernels

    device.prepare()
    specs = kernels.specs()
    if device.IS_EMULATED:
        journal.end_case(group.name, group.name, SKIPPED, "needs a card: the emulator has no nvcc")
    else:
        kernels.compile_at_once(specs)
        journal.end_case(group.name, group.name, PASSED)


def list_cases(group, journal):
    from tests.gpu.command.pytest_plugins import Lister, run_pytest

    run_pytest(group.target, Lister(journal), "--collect-only", "-qq")


def run_checks(group, journal):
    from tests.gpu.command.pytest_plugins import Recorder, run_pytest

    run_pytest(group.target, recorder := Recorder(group.name, journal), "-v")
    if not recorder.has_listed:
        sys.exit("Its cases could not be collected")


def run_benchmark(group, journal):
    from tests.gpu.benches import run_suite

    reasons = []
    for measurement in run_suite(group.target):
        journal.write("measured", group.name, **asdict(measurement))
        reasons.append(measurement.not_run)
    if all(reasons):
        journal.end_case(group.name, group.name, SKIPPED, reasons[0])
    else:
        journal.end_case(group.name, group.name, PASSED)


def _end_with_supervisor(pipe):
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


def main(folder, fields):
    # Copies of the descriptors, since pytest redirects the standard ones.
    threading.Thread(target=_end_with_supervisor, args=[os.dup(0)], daemon=True).start()
    faulthandler.enable(stacks := os.dup(2))
    faulthandler.register(DUMP_STACKS, stacks)
    use_ipc_capable_allocator()
    group = Group(*json.loads(fields))
    work = {
        "compile": compile_kernels,
        "list": list_cases,
        "checks": run_checks,
        "benchmark": run_benchmark,
    }
    work[group.kind](group, Journal(folder))
    os._exit(0)  # at once, whatever threads a library has left


if __name__ == "__main__":
    main(*sys.argv[1:])
