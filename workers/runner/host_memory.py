"""The tensors of the host tier, and the thread that copies blocks to and from them."""

import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvtransfer.layout import PoolId
from workers.backends.base import Backend
from workers.core.cache.host_tier import HostCopy


class HostCopyEnded(NamedTuple):
    """The outcome of one copy. An error also ends the thread."""

    seconds: float
    error: Exception | None = None


class HostMemory:
    """Copies blocks between the device and the host tier or `staging`, on a thread of its own."""

    def __init__(
        self,
        backend: Backend,
        device: dict[PoolId, Tensor],
        host: dict[PoolId, Tensor],
        report: Callable[[HostCopyEnded], None],
    ) -> None:
        self._backend = backend
        self._device, self._host = device, host
        self.staging: dict[PoolId, Tensor] = {}
        self._report = report
        self._copies: queue.Queue[HostCopy | None] = queue.Queue()
        self._thread = threading.Thread(target=self._run, name="host-memory", daemon=True)
        self._thread.start()

    def start(self, copy: HostCopy) -> None:
        self._copies.put(copy)

    def close(self) -> None:
        self._copies.put(None)
        self._thread.join()

    @torch.inference_mode()
    def _run(self) -> None:
        try:
            while (copy := self._copies.get()) is not None:
                start_s = time.monotonic()
                host = self.staging if copy.is_staged else self._host
                if copy.to_host:
                    sources, destinations = self._device, host
                else:
                    sources, destinations = host, self._device
                self._backend.copy_in_background(
                    [destinations[block.pool][block.destination] for block in copy.blocks],
                    [sources[block.pool][block.source] for block in copy.blocks],
                )
                self._report(HostCopyEnded(time.monotonic() - start_s))
        except Exception as error:
            self._report(HostCopyEnded(0.0, error))
