"""The record of every run in one folder, to which each process appends a line as things happen."""

import contextlib
import json
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from tests.gpu.command.machine import CannotStart

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"


@dataclass
class State:
    runs: list = field(default_factory=list)  # what `describe_machine` said before each
    listed: dict = field(default_factory=dict)  # the cases of each group, once they are known
    results: dict = field(default_factory=dict)  # the latest of each case, with its `run`
    running: dict = field(default_factory=dict)  # by group, the case that has not ended
    heard_at: dict = field(default_factory=dict)  # by group, the time of its latest line
    measurements: dict = field(default_factory=lambda: defaultdict(dict))  # by group, then name

    @property
    def source(self):
        return self.runs[-1]["source"]

    def cases(self, group):
        """A group stands for itself until it is listed, and where it failed outside any case."""
        cases = self.listed.get(group, [group])
        has_own_result = group in self.results and group not in cases
        return [*cases, group] if has_own_result else cases

    def is_due(self, case, retries):
        """A failure of an earlier run is worth a retry, since the code may have been mended."""
        if not (result := self.results.get(case)):
            return True
        return retries and result["outcome"] == FAILED and not self.has_ended_in_this_run(case)

    def has_ended_in_this_run(self, case):
        return case in self.results and self.results[case]["run"] == len(self.runs)

    def due(self, group):
        return [case for case in self.cases(group.name) if self.is_due(case, group.retries)]

    def apply(self, event, group="", at=0.0, **fields):
        self.heard_at[group] = at
        match event:
            case "run":
                self.runs.append(fields)
            case "launched":
                self.results.pop(group, None)
                self.running.pop(group, None)
            case "listed":
                self.listed[group] = fields["cases"]
            case "started":
                self.running[group] = fields["case"]
            case "ended":
                self.running.pop(group, None)
                self.results[fields["case"]] = fields | {
                    "run": len(self.runs),
                    "source": self.source,
                }
            case "measured":
                self.measurements[group][fields["name"]] = fields | {"source": self.source}


class Journal:
    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self._path = self.folder / "journal.jsonl"

    def begin_run(self, machine):
        self.folder.mkdir(parents=True, exist_ok=True)
        if (runs := self.read().runs) and runs[0]["device"] != machine["device"]:
            raise CannotStart(
                f"{self.folder} has the results of {runs[0]['device']!r}, and this GPU is"
                f" {machine['device']!r}; give another --out"
            )
        self.write("run", **machine)

    def write(self, event, group="", **fields):
        line = json.dumps({"event": event, "group": group, "at": time.time(), **fields})
        # One write, so that processes do not interleave. A line starts with its newline, so that
        # one which a kill has cut short spoils no other.
        with self._path.open("ab", buffering=0) as file:
            file.write(f"\n{line}".encode())

    def end_case(self, group, case, outcome, detail=""):
        self.write("ended", group, case=case, outcome=outcome, detail=detail)

    def read(self):
        state = State()
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with contextlib.suppress(json.JSONDecodeError):
                state.apply(**json.loads(line))
        return state
