"""Keeps requests open at the server until every line has a row, or the server is lost."""

import asyncio
import random
import time
from collections.abc import Iterator

from cluster.cli.common.progress_line import show_progress
from cluster.cli.common.server_text import printable
from cluster.cli.run_batch.client import BatchClient, TryAgain
from cluster.cli.run_batch.input_file import BatchRequest
from cluster.cli.run_batch.ledger import Entry, Ledger
from cluster.cli.run_batch.output_file import OutputFile
from cluster.cli.run_batch.progress import BatchProgress
from cluster.cli.run_batch.rows import Answer, answer_row
from workers.config.errors import StartupError

# The waits after a line's failures. After the last, the line goes behind all others, so that one
# which a proxy always cuts off holds nobody up.
BACKOFF_S = 0.25, 0.5, 1, 2, 4
MAX_RETRY_AFTER_S = 60
PROBE_PERIOD_S = 10


class BatchSender:
    """Sends the requests of a ledger that have no row, and writes their answers."""

    def __init__(
        self, client: BatchClient, ledger: Ledger, output: OutputFile, retry_timeout_s: float
    ) -> None:
        self._client, self._ledger, self._output = client, ledger, output
        self._retry_timeout_s = retry_timeout_s
        self._progress = BatchProgress(ledger, output)
        self._answered_s = time.monotonic()
        self._failing_since_s: float | None = None
        self._open_since_s: dict[int, float] = {}  # by line, and so the oldest first
        self._suitable_models: list[str] | None = None

    async def run(self, concurrency: int) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                showing = tasks.create_task(show_progress(self._progress.line))
                probing = tasks.create_task(self._probe())
                while self._ledger.has_pending_requests():
                    pending = self._ledger.pending_requests()
                    count = min(concurrency, self._ledger.lines - self._ledger.rows)
                    await asyncio.wait(
                        [tasks.create_task(self._work(pending)) for _ in range(count)]
                    )
                showing.cancel()
                probing.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _work(self, pending: Iterator[tuple[Entry, BatchRequest]]) -> None:
        for entry, request in pending:
            if answer := await self._try(entry, request):
                if answer.status in (404, 405):
                    await self._check_server_suits(answer)
                self._output.append(entry.number, answer_row(entry, answer))
                self._progress.add(answer)

    async def _try(self, entry: Entry, request: BatchRequest) -> Answer | None:
        for backoff_s in BACKOFF_S:
            try:
                answer = await self._send(entry, request)
            except TryAgain as failure:
                self._on_failure(entry, failure)
                wait_s = max(backoff_s, min(failure.after_s, MAX_RETRY_AFTER_S))
                await asyncio.sleep(wait_s * random.uniform(1, 1.5))  # so that they come back apart
            else:
                self._answered_s, self._failing_since_s = time.monotonic(), None
                return answer
        return None

    async def _send(self, entry: Entry, request: BatchRequest) -> Answer:
        self._open_since_s[entry.number] = time.monotonic()
        try:
            return await self._client.send(request, entry.row_id)
        finally:
            del self._open_since_s[entry.number]

    def _on_failure(self, entry: Entry, failure: TryAgain) -> None:
        self._progress.trouble = str(failure)
        if failure.is_busy:  # a full server is a live one, however long its queue takes
            self._failing_since_s = None
            return
        now_s = time.monotonic()
        if self._failing_since_s is None:
            self._failing_since_s = now_s
        # A request that has stayed open through all of the failures is being worked on.
        oldest_s = next(iter(self._open_since_s.values()), now_s)
        is_working = oldest_s < self._failing_since_s
        if now_s - self._failing_since_s >= self._retry_timeout_s and not is_working:
            raise self._lost(f"line {entry.number} got {failure}")

    async def _probe(self) -> None:
        """Find a server that has frozen or vanished, whose open requests only seem slow."""
        alive_s = time.monotonic()
        while True:
            await asyncio.sleep(PROBE_PERIOD_S)
            if time.monotonic() - self._answered_s < PROBE_PERIOD_S:
                continue
            try:
                await self._client.models()
                alive_s = time.monotonic()
            except StartupError as error:
                if time.monotonic() - max(alive_s, self._answered_s) >= self._retry_timeout_s:
                    raise self._lost(str(error)) from error

    def _lost(self, cause: str) -> StartupError:
        return StartupError(f"the server has failed for {self._retry_timeout_s:g} s ({cause})")

    async def _check_server_suits(self, answer: Answer) -> None:
        """Stop if every line would get this 404: then the command is at fault, and no line is."""
        models = await self._client.models()
        if models == self._suitable_models:
            return
        if not models:
            raise StartupError(
                f"{self._client.url} lists no model, and answers with status {answer.status}:"
                " check the URL"
            )
        if not any(map(self._ledger.names_model, [*models, None])):
            raise StartupError(
                f"no line names a model of the server, which has {printable(', '.join(models))}:"
                " change the lines, or give the server their name with --served-model-name"
            )
        self._suitable_models = models
