"""On PYTHONPATH, this gives each process of a cluster the emulated GPU, and reports on its use."""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[3]))

from tests import emulated_gpu
from tests.emulated_gpu.imports import after_import


def report_replays(graphs):
    replay = graphs.CUDAGraph.replay

    def replay_and_report(graph):
        replay(graph)
        with Path(os.environ["REPLAYS_FOLDER"], str(os.getpid())).open("a") as file:
            file.write(".")

    return mock.patch.object(graphs.CUDAGraph, "replay", replay_and_report)


hooks = contextlib.ExitStack()
hooks.enter_context(after_import("tests.emulated_gpu.graphs", f"{__name__}:report_replays"))
emulated_gpu.install()
