"""The process of one group. It exits with 0 unless something failed that it could not record."""

import faulthandler
import json
import os
import signal
import sys
import threading
from dataclasses import asdict

from tests.gpu.command.groups import BUILDS, Group
from tests.gpu.command.journal import FAILED, PASSED, SKIPPED, Journal
from tests.gpu.command.process import DUMP_STACKS
from workers.engine.allocator import use_ipc_capable_allocator


def compile_kernels(group, journal):
    os.nice(10)  # the checks that need no kernel are running meanwhile
    from tests.gpu import device, kernels

    device.prepare()
    journal.write("listed", group.name, cases=BUILDS)
    for build in BUILDS:
        journal.write("started", group.name, case=build)
        specs, outcome, detail = kernels.specs(build), PASSED, ""
        if device.IS_EMULATED:
            outcome, detail = SKIPPED, "needs a card: the emulator loads nothing that nvcc builds"
        else:
            try:
                kernels.compile_at_once(specs)
            except RuntimeError:
                if errors := kernels.compile_each(specs):
                    outcome, detail = FAILED, "\n\n".join(errors)
        journal.end_case(group.name, build, outcome, detail)


def list_cases(group, journal):
    from tests.gpu.command.pytest_plugins import Lister, run_pytest

    run_pytest(group.target, Lister(journal), "--collect-only", "-qq")


def run_checks(group, journal):
    from tests.gpu.command.pytest_plugins import Recorder, run_pytest

    run_pytest(group.target, recorder := Recorder(group, journal), "-v")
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
