"""The pytest plugins that write a group's cases and their results to the journal."""

import os
import sys
from collections import defaultdict

import pytest

from tests.gpu.command.journal import FAILED, PASSED, SKIPPED

MAX_OUTPUT_CHARACTERS = 20_000


def run_pytest(target, plugin, *options):
    # Output is captured in Python alone, so that a native library's last words reach the log.
    fixed = "-p", "no:cacheprovider", "-p", "no:faulthandler", "--capture=tee-sys", "--tb=long"
    pytest.main([target, *fixed, "--disable-warnings", *options], plugins=[plugin])


def _case(item):
    return f"{item.path.name}::{item.name}"


class Lister:
    def __init__(self, journal):
        self._journal = journal

    def pytest_collection_finish(self, session):
        by_group = defaultdict(list)
        for item in session.items:
            by_group[item.path.stem.removeprefix("test_")].append(_case(item))
        for group, cases in by_group.items():
            self._journal.write("listed", group, cases=cases)


class Recorder:
    """Runs only the cases that are due."""

    def __init__(self, group, journal):
        self._group, self._retries, self._journal = group.name, group.retries, journal
        self._reports = []
        self.has_listed = False

    def pytest_collection_modifyitems(self, session, items):
        if items and not session.testsfailed:
            self._journal.write("listed", self._group, cases=[*map(_case, items)])
            self.has_listed, state = True, self._journal.read()
            items[:] = [item for item in items if state.is_due(_case(item), self._retries)]

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self._journal.write("started", self._group, case=_case(item))
        self._reports = []
        result = yield
        outcome, detail = _outcome_of(self._reports)
        if error := _lasting_cuda_error():
            outcome, detail = FAILED, f"{detail}\n\nAfter this case, CUDA says: {error}"
        self._journal.end_case(self._group, _case(item), outcome, detail)
        if error:
            os._exit(0)  # every later case would fail too, so they are left to a new process
        return result


def _outcome_of(reports):
    if failures := [report.longreprtext for report in reports if report.failed]:
        sections = reports[-1].sections
        output = [f"{title}:\n{text[-MAX_OUTPUT_CHARACTERS:]}" for title, text in sections]
        return FAILED, "\n\n".join(failures + output)
    if skips := [report for report in reports if report.skipped]:
        return SKIPPED, skips[0].longrepr[2].removeprefix("Skipped: ")
    return PASSED, ""


def _lasting_cuda_error():
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return error
    return None
