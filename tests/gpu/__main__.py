"""Checks and measures a GPU, with no Ray, HTTP stack, network or download."""

import argparse
import math
import os
import signal
import sys
import time
from pathlib import Path

from tests import emulated_gpu
from tests.gpu.command.groups import GROUPS
from tests.gpu.command.journal import Journal
from tests.gpu.command.machine import CannotStart, describe_machine
from tests.gpu.command.report import write_report
from tests.gpu.command.supervisor import Supervisor

STOPPING_S = 4  # kept back from the limit, to end the groups and write the report
EPILOG = """\
It needs PyTorch, Triton with Python's headers, transformers, pytest, FlashInfer
with nvcc and ninja, NIXL's build for that PyTorch's CUDA, llguidance, msgspec,
psutil, pydantic and pyzmq. A case that needs a second card or a newer
transformers is not run.

DIR gets summary.md, report.json, log.txt, versions.json and journal.jsonl. The
next run with the same DIR and kind of device takes the remaining cases, and
then the failed ones. Passed cases are kept even if the source has changed.

A crash, a lasting CUDA error, or 150 s without progress (240 s in a benchmark)
fails the running case. CUDA_LAUNCH_BLOCKING=1 finds the kernel behind an error.

The build runs a compiler for each core or each 2 GiB of free memory, whichever
are fewer, unless MAX_JOBS is set. Modules are cached under
FLASHINFER_WORKSPACE_BASE or the home folder. To skip the build, put those that
tests.gpu.kernels.specs lists in FlashInfer's data/aot/NAME/NAME.so.
"""


def main():
    started_s, parser = time.monotonic(), _parser()
    arguments = parser.parse_args()
    if not arguments.minutes > 0:
        parser.error("--minutes must be above 0")
    deadline_s = started_s + 60 * arguments.minutes - STOPPING_S
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.pop(emulated_gpu.VARIABLE, None)
    if arguments.emulate:
        os.environ[emulated_gpu.VARIABLE] = "1"
    try:
        journal = Journal(arguments.out)
        journal.begin_run(describe_machine(deadline_s))
    except (CannotStart, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped before it had begun")
    try:
        Supervisor(GROUPS, journal, lambda: write_report(GROUPS, journal)).run(deadline_s)
    except KeyboardInterrupt:
        print("Stopped")
    report = write_report(GROUPS, journal)
    print("{device}: {passed} passed, {failed} failed, {not_run} not run.".format(**report))
    if not report["complete"]:
        print("Some are left. The same command goes on from here.")
    print(f"See {arguments.out / 'summary.md'}")
    sys.exit(1 if report["failed"] else 0)


def _parser():
    parser = argparse.ArgumentParser(
        prog="python -m tests.gpu",
        description=__doc__,
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="for the results; it resumes there")
    add("--minutes", type=float, default=math.inf, metavar="N", help="stop within this time")
    add("--emulate", action="store_true", help='use the device "emulated", which gives no times')
    return parser


if __name__ == "__main__":
    main()
