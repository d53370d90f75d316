"""Runs the groups in order, a few at a time, and ends those that hang or outlast the limit."""

import os
import signal
import time

from tests.gpu.command.journal import FAILED
from tests.gpu.command.process import GroupProcess

POLL_S, DUMP_S = 0.2, 0.5
# A check's models are tiny, so the host is what limits it.
MAX_AT_ONCE, CORES_FOR_EACH = 4, 2


class Supervisor:
    def __init__(self, groups, journal, on_news):
        self._groups, self._journal, self._on_news = groups, journal, on_news
        self._at_once = max(1, min(MAX_AT_ONCE, len(os.sched_getaffinity(0)) // CORES_FOR_EACH))
        self._waiting, self._running = [], []
        self._state = journal.read()
        self._due_at_launch = {}

    def run(self, deadline_s):
        self._waiting = self._plan()
        self._on_news()
        try:
            while (self._waiting or self._running) and time.monotonic() < deadline_s:
                while self._waiting and self._may_start(self._waiting[0]):
                    self._start(self._waiting.pop(0))
                time.sleep(POLL_S)
                self._watch()
        finally:
            _dump_stacks(self._running)  # to the log, in case one of them hangs
            for process in self._running:
                process.stop()

    def _plan(self):
        """What has never run comes first, since a failure may take long to fail again."""
        state, on_gpu = self._state, [group for group in self._groups if group.uses_gpu]
        first = [group for group in on_gpu if state.due(group)]
        retrying = (group._replace(retries=True) for group in on_gpu)
        last = [group for group in retrying if self._has_failed(group)]
        # The kernels are compiled in each run that needs them, as it may be on another machine.
        is_needed = {"compile": any(group.builds for group in first + last), "list": bool(first)}
        helpers = [g for g in self._groups if not g.uses_gpu]
        return [g for g in helpers if is_needed[g.kind] or self._has_failed(g)] + first + last

    def _has_failed(self, group):
        results = (self._state.results.get(case) for case in self._state.cases(group.name))
        return any(result and result["outcome"] == FAILED for result in results)

    def _may_start(self, group):
        running = [process.group for process in self._running]
        is_built = all(map(self._state.has_ended_in_this_run, group.builds))
        if not is_built and any(other.kind == "compile" for other in running):
            return False
        if any(other.name == group.name for other in running):
            return False
        if group.kind == "benchmark":  # which a busy core would disturb too
            return not running
        on_gpu = [other for other in running if other.uses_gpu]
        if any(other.needs_whole_gpu for other in [group, *on_gpu]):
            return not on_gpu
        return len(on_gpu) < self._at_once

    def _start(self, group):
        self._journal.write("launched", group.name)
        self._running.append(GroupProcess(group, self._journal.folder))
        self._due_at_launch[group.name] = self._state.due(group)
        print(f"{group.name}: started", flush=True)

    def _watch(self):
        # The statuses first: a process that has ended has by then written its last line.
        statuses = {process: process.exit_status for process in self._running}
        before, self._state = self._state, self._journal.read()
        for process, status in statuses.items():
            group = process.group
            if status is not None:
                self._end(process, _describe_exit(status))
            elif time.time() - self._state.heard_at[group.name] > group.max_silence_s:
                _dump_stacks([process])
                self._end(process, f"It hung: nothing ended in {group.max_silence_s:g} s.")
        if self._state != before:
            self._on_news()

    def _end(self, process, trouble):
        self._running.remove(process)
        name, output = process.group.name, process.stop()
        case = self._state.running.get(name)
        if trouble or case:
            detail = f"{trouble or 'Its process ended early.'}\n\n{output}"
            self._journal.end_case(name, case or name, FAILED, detail)
        state = self._state = self._journal.read()
        results = [state.results[case] for case in state.cases(name) if case in state.results]
        failures = sum(result["outcome"] == FAILED for result in results)
        print(f"{name}: ended, {failures} failed", flush=True)
        # What a crash left of a group runs after all else, for as long as each try gets further.
        due = state.due(process.group) if process.group.kind == "checks" else []
        if due and name not in state.results and due != self._due_at_launch[name]:
            self._waiting.append(process.group)


def _dump_stacks(processes):
    for process in processes:
        process.dump_stacks()
    if processes:
        time.sleep(DUMP_S)


def _describe_exit(status):
    if status < 0:
        return f"Its process was killed: {signal.strsignal(-status)}."
    return f"Its process exited with {status}." if status else None
