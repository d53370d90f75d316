"""The dispatcher on an event loop, joined to a mailbox. It is all that the API sees of workers."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable

from cluster.config import Config
from cluster.dispatcher import Dispatcher, Listener
from cluster.routing.router import Router
from kvtransfer.messages import Address
from workers.mailbox import Mailbox
from workers.protocol import ToIngress, WorkerInfo, WorkerStatus
from workers.request import Request

logger = logging.getLogger(__name__)

STATUS_TIMEOUT_S = 3

StatusQuery = Callable[[], Awaitable[WorkerStatus]]


class Gateway:
    def __init__(self, config: Config, host: str) -> None:
        loop = asyncio.get_running_loop()

        def deliver(peer: Address, message: ToIngress) -> None:
            loop.call_soon_threadsafe(self._on_message, peer, message)

        self._mailbox = Mailbox(f"ingress-{secrets.token_hex(4)}", host, ToIngress, deliver)
        self._dispatcher = Dispatcher(Router(config.disaggregate))
        self._requested = {"prefill": config.prefill, "decode": config.decode}
        self._status_of: dict[Address, StatusQuery] = {}
        self.started = asyncio.Event()  # set once every requested worker has been ready

    def workers(self, role: str | None = None) -> list[WorkerInfo]:
        views = self._dispatcher.router.workers.values()
        return [view.info for view in views if role in (None, view.info.role)]

    @property
    def healthy(self) -> bool:
        return self.started.is_set() and bool(self.workers("decode"))

    async def statuses(self) -> list[tuple[WorkerInfo, WorkerStatus]]:
        """Asks each worker now. One that does not answer is left out."""
        workers = sorted(
            self.workers(), key=lambda info: (info.role != "prefill", info.address.name)
        )
        queries = (
            asyncio.wait_for(self._status_of[w.address](), STATUS_TIMEOUT_S) for w in workers
        )
        answers = await asyncio.gather(*queries, return_exceptions=True)
        return [
            (w, a) for w, a in zip(workers, answers, strict=True) if isinstance(a, WorkerStatus)
        ]

    def add_worker(self, info: WorkerInfo, status: StatusQuery) -> None:
        self._status_of[info.address] = status
        self._dispatcher.add_worker(info)
        self._flush()
        if all(len(self.workers(role)) >= count for role, count in self._requested.items()):
            self.started.set()

    def remove_worker(self, address: Address) -> None:
        logger.warning("Worker %s is gone", address)
        del self._status_of[address]
        self._dispatcher.remove_worker(address)
        self._flush()
        self._mailbox.forget(address)

    def submit(self, request: Request, listener: Listener) -> None:
        self._dispatcher.submit(request, listener)
        self._flush()

    def abort(self, request_id: str, choice: int | None = None) -> None:
        self._dispatcher.abort(request_id, choice)
        self._flush()

    def close(self) -> None:
        self._mailbox.close()

    def _on_message(self, peer: Address, message: ToIngress) -> None:
        self._dispatcher.on_message(peer, message)
        self._flush()

    def _flush(self) -> None:
        for to, message in self._dispatcher.outbox.take().messages:
            self._mailbox.send(to, message)
