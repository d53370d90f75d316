"""Running the `baton` command in the test's own process."""

import sys
from typing import NamedTuple
from unittest import mock

from cluster.cli import main as cli


class Ended(NamedTuple):
    status: int | str  # text is printed, and the status is then 1
    out: str
    err: str


def run_baton(capsys, *arguments):
    with (
        mock.patch.object(sys, "argv", ["baton", *arguments]),
        mock.patch.object(cli, "stop_on_signals"),
    ):
        try:
            cli.main()
        except SystemExit as exit:
            return Ended(exit.code, *capsys.readouterr())
    return Ended(0, *capsys.readouterr())


def assert_refused(ended, message):
    assert message in ended.status and ended.status.isprintable() and not ended.out, ended
