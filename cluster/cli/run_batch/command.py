"""What `baton run-batch` does with its arguments."""

import asyncio
import contextlib
import secrets
import signal
import sqlite3
import sys
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any

from pydantic import SecretStr

from cluster.cli.common.fetching import allow_many_connections, base_url, open_session
from cluster.cli.run_batch.arguments import RETRY_TIMEOUT_S, Arguments, parse_arguments
from cluster.cli.run_batch.client import BatchClient
from cluster.cli.run_batch.input_file import read_lines
from cluster.cli.run_batch.ledger import Ledger
from cluster.cli.run_batch.output_file import OutputFile, open_output
from cluster.cli.run_batch.own_server import OwnServer, Serve, own_server
from cluster.cli.run_batch.rows import problem_row
from cluster.cli.run_batch.sender import BatchSender
from cluster.config.api_keys import first_key
from cluster.config.settings import Config
from workers.config.errors import StartupError

STOPPED = 130  # the exit status after a signal


def run_batch(
    argv: Sequence[str], read_arguments: Callable[[Sequence[str]], Config], serve: Serve
) -> int:
    """Run a batch, and return the exit status. The two functions are those of `baton serve`."""
    arguments = parse_arguments(argv)
    keys, config = arguments.url_keys, None
    if arguments.url is None:
        config = read_arguments(["serve", *arguments.serve_arguments])
        keys = config.api_key or SecretStr(secrets.token_hex(24))  # to keep other users out
        config = config.model_copy(update={"api_key": keys})
    else:
        base_url(arguments.url)  # a mistake in it is found before a long file is read
    try:
        with _open_job(arguments) as (ledger, output):
            _Job(arguments, ledger, output, keys).run(serve, config)
    except KeyboardInterrupt:
        print("Stopped. The same command resumes the batch.", file=sys.stderr, flush=True)
        return STOPPED
    failed = f" {output.failed:,} failed, first {output.first_failure}" if output.failed else ""
    print(f"{arguments.output_file} has all {ledger.rows:,} rows.{failed}", flush=True)
    return 0


@contextlib.contextmanager
def _open_job(arguments: Arguments) -> Iterator[tuple[Ledger, OutputFile]]:
    """Read both files. Until the block ends, a failure of a file becomes a `StartupError`."""
    path = arguments.input_file
    try:
        with (
            path.open(encoding="utf-8", errors="surrogateescape") as file,
            contextlib.closing(Ledger()) as ledger,
            open_output(arguments.output_file, file.fileno(), ledger) as output,
        ):
            print(f"Reading {path}", file=sys.stderr, flush=True)
            ledger.add_lines(read_lines(file))
            output.resume()
            yield ledger, output
    except OSError as error:
        name = error.filename or arguments.output_file
        raise StartupError(f"cannot use {name}: {error.strerror}") from error
    except sqlite3.OperationalError as error:
        raise StartupError(
            f"cannot keep a temporary copy of {path} ({error}): set TMPDIR to a folder with room"
        ) from error


class _Job:
    """One run over the lines that have no row yet."""

    def __init__(
        self, arguments: Arguments, ledger: Ledger, output: OutputFile, keys: SecretStr | None
    ) -> None:
        self._arguments, self._ledger, self._output = arguments, ledger, output
        self._key = first_key(keys) if keys else None

    def run(self, serve: Serve, config: Config | None) -> None:
        arguments, ledger = self._arguments, self._ledger
        if ledger.rows:
            print(f"{ledger.rows:,} of {ledger.lines:,} lines have rows already", file=sys.stderr)
        allow_many_connections()
        if not ledger.has_pending_requests():
            self._write_problems()
        elif config:
            with own_server(serve, config, keeps_port=arguments.enable_metrics) as server:
                _run_until_signal(self._send_to_own(server, config.recovery_timeout_s))
        else:
            _run_until_signal(self._send(arguments.url or "", RETRY_TIMEOUT_S))
        try:
            self._output.finish()
        except OSError as error:
            raise StartupError(
                f"{arguments.output_file} has every row, but cannot be put in the input's order"
                f" ({error.strerror}); the same command tries again"
            ) from error

    async def _send_to_own(self, server: OwnServer, retry_timeout_s: float) -> None:
        async def send() -> None:
            async with open_session(None, self._arguments.timeout_s) as session:
                await server.wait_until_ready(session)
            await self._send(server.url, retry_timeout_s)

        tasks = asyncio.create_task(send()), asyncio.create_task(server.watch())
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()  # `asyncio.run` cancels the other

    async def _send(self, url: str, default_retry_timeout_s: float) -> None:
        arguments, ledger = self._arguments, self._ledger
        retry_timeout_s = arguments.retry_timeout_s or default_retry_timeout_s
        async with open_session(self._key, arguments.timeout_s) as session:
            client = BatchClient(session, base_url(url), arguments.timeout_s)
            await client.models()  # a wrong URL or key stops the run at once, with nothing written
            self._write_problems()
            try:
                await BatchSender(client, ledger, self._output, retry_timeout_s).run(
                    arguments.concurrency
                )
            except StartupError as error:
                left = f"{ledger.lines - ledger.rows:,} of {ledger.lines:,} lines are left"
                raise StartupError(f"{error}. {left} for a later run") from error

    def _write_problems(self) -> None:
        for entry, problem in self._ledger.pending_problems():
            self._output.append(entry.number, problem_row(entry, problem))


def _run_until_signal(work: Coroutine[Any, Any, None]) -> None:
    """Run `work`, which a signal cancels. `KeyboardInterrupt` comes only once it has unwound."""

    async def run() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        for number in handlers:
            loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        await work

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        asyncio.run(run())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
