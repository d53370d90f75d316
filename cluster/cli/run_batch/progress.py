"""The running totals of a batch."""

import time
from datetime import timedelta

from cluster.cli.run_batch.ledger import Ledger
from cluster.cli.run_batch.output_file import OutputFile
from cluster.cli.run_batch.rows import Answer, value_at


class BatchProgress:
    """Counts the rows of the whole job, and the rate and the tokens of this run alone."""

    def __init__(self, ledger: Ledger, output: OutputFile) -> None:
        self._ledger, self._output = ledger, output
        self.trouble = ""  # the last failure that is being retried, until an answer comes
        self._answers = self._tokens = 0
        self._start_s = time.monotonic()

    def add(self, answer: Answer) -> None:
        self.trouble = ""
        self._answers += 1
        for name in "completion_tokens", "output_tokens":
            if isinstance(tokens := value_at(answer.body, "usage", name), int):
                self._tokens += tokens
                break

    def line(self) -> str:
        rows, lines = self._ledger.rows, self._ledger.lines
        elapsed_s = time.monotonic() - self._start_s
        done = f"{_clock(elapsed_s)}: {rows:,} of {lines:,} lines, {self._output.failed:,} failed"
        if self.trouble:
            return f"{done}; retrying after {self.trouble}"
        if not self._answers:
            return done
        rate = f"{done}, {self._tokens / elapsed_s:,.0f} tokens/s"
        left_s = (lines - rows) * elapsed_s / self._answers
        return f"{rate}, about {_clock(left_s)} left" if rows < lines else rate


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
