"""From the journal to `report.json`, `summary.md` and `versions.json`."""

import json
import textwrap
from collections import Counter

from benchmarks.device.measurement import Measurement
from benchmarks.device.table import markdown_table
from tests.gpu.command.journal import FAILED, PASSED

NOT_RUN, NOT_REACHED = "not_run", "not reached yet"


def write_report(groups, journal):
    state = journal.read()
    cases = [
        _case(state, group.name, case)
        for group in groups
        for case in state.cases(group.name)
        if group.uses_gpu or case in state.results
    ]
    counts = Counter(case["outcome"] for case in cases)
    report = {
        "device": state.runs[-1]["device"],
        **{outcome: counts[outcome] for outcome in (PASSED, FAILED, NOT_RUN)},
        "complete": all(case["name"] in state.results for case in cases),
        "cases": cases,
        "benchmarks": [m for g in groups for m in state.measurements.get(g.name, {}).values()],
    }
    _replace(journal.folder / "report.json", json.dumps(report, indent=1))
    _replace(journal.folder / "versions.json", json.dumps(state.runs[-1], indent=1))
    _replace(journal.folder / "summary.md", "\n\n".join(_summary(report)))
    return report


def _case(state, group, name):
    result = state.results.get(name, {"outcome": NOT_RUN, "detail": NOT_REACHED})
    return {
        "name": name,
        "group": group,
        "outcome": result["outcome"] if result["outcome"] in (PASSED, FAILED) else NOT_RUN,
        "detail": result["detail"],
        "source": result.get("source"),
    }


def _summary(report):
    cases = report["cases"]
    yield f"# {report['device']}"
    yield "{passed} passed, {failed} failed, {not_run} not run.".format(**report)
    if report["device"] == "emulated":
        yield "The emulated GPU computes on the CPU. It gives counts, and no times."
    if len({case["source"] for case in cases + report["benchmarks"]} - {None}) > 1:
        yield "The source changed between runs. `report.json` says which each case ran on."
    yield _table_of_groups(cases)
    if reasons := Counter((c["group"], c["detail"]) for c in cases if c["outcome"] == NOT_RUN):
        yield "## Not run"
        yield "\n".join(f"- {group}, {n}: {reason}" for (group, reason), n in reasons.items())
    if report["benchmarks"]:
        yield "## Benchmarks"
        yield markdown_table(map(_measurement, report["benchmarks"]))
    for case in cases:
        if case["outcome"] == FAILED:
            yield f"## Failed: {case['name']}"
            yield textwrap.indent(case["detail"], "    ")


def _measurement(fields):
    return Measurement.from_json({key: value for key, value in fields.items() if key != "source"})


def _table_of_groups(cases):
    counts = Counter((case["group"], case["outcome"]) for case in cases)
    rows = ["| Group | Passed | Failed | Not run |", "|---|---|---|---|"]
    for group in dict.fromkeys(case["group"] for case in cases):
        cells = (str(counts[group, outcome]) for outcome in (PASSED, FAILED, NOT_RUN))
        rows.append(f"| {group} | {' | '.join(cells)} |")
    return "\n".join(rows)


def _replace(path, text):
    """Whole or not at all, since the machine may be taken away at any moment."""
    partial = path.with_suffix(".partial")
    partial.write_text(f"{text}\n", errors="replace")
    partial.replace(path)
