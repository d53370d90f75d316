"""Real Gloo ranks, as threads of the test's own process."""

import tempfile
from concurrent.futures import Future
from pathlib import Path
from threading import Thread

import torch

from workers.backends.collective import join
from workers.config.settings import RankInfo


def in_thread(work, *arguments):
    """A daemon, so that a rank which waits for a failed one cannot hang the tests."""
    future = Future()

    def run():
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def on_ranks(tp_size, work):
    """Each rank's result of `work(ranks)`."""
    with tempfile.TemporaryDirectory() as folder:

        @torch.inference_mode()
        def run(rank):
            return work(join(RankInfo(rank, tp_size, Path(folder)), torch.device("cpu")))

        futures = [in_thread(run, rank) for rank in range(tp_size)]
        return [future.result(timeout=120) for future in futures]
