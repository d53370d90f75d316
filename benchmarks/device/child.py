"""The second process of a measurement."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import get_context
from multiprocessing.connection import Connection


@contextmanager
def child(
    main: Callable[..., None], *arguments: object, first: Callable[[], None] | None = None
) -> Iterator[Connection]:
    """Calls `main` with the other end of the connection, and then `arguments`.

    The child calls `first` before it imports the module of `main`.
    """
    context = get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run, args=(theirs, first), daemon=True)
    process.start()
    theirs.close()
    try:
        ours.send((main, arguments))
        yield ours
    finally:
        process.kill()
        process.join()


def _run(parent: Connection, first: Callable[[], None] | None) -> None:
    if first:
        first()
    main, arguments = parent.recv()
    main(parent, *arguments)
