"""What `baton simulate` does with its flags."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cluster.cli.common.flags import parse_flags
from cluster.cli.common.trace import TraceRow, read_trace
from cluster.cli.simulate.report import (
    describe_cluster,
    format_figures,
    format_ratios,
    ranking_key,
    summarize,
)
from cluster.cli.simulate.run import Result, replay
from cluster.cli.simulate.scenario import Scenario
from cluster.cli.simulate.timing import Timing
from workers.config.errors import StartupError


def simulate(
    trace: Path,
    search: bool = False,
    as_json: bool = False,
    plot: Path | None = None,
    **settings: Any,
) -> None:
    scenario = _parse_scenario(settings)
    if search and (scenario.workers or scenario.adaptive_roles):
        other = "--workers" if scenario.workers else "--adaptive-roles"
        raise StartupError(f"--search compares fixed ratios of --prefill and --decode, not {other}")
    if plot:
        from cluster.cli.common.chart import check_path
        from cluster.cli.simulate import plot as plotting

        check_path(plot)
    rows = read_trace(trace)
    results = search_ratios(rows, scenario) if search else [replay(rows, scenario)]
    result = max(results, key=lambda result: ranking_key(summarize(result)))
    figures, ratios = summarize(result), [summarize(r) for r in results if search]
    if as_json:
        print(json.dumps({**figures, "ratios": ratios} if search else figures, indent=2))
    else:
        if search:
            print(format_ratios(ratios), end="\n\n")
        print(describe_cluster(result.scenario), format_figures(figures), sep="\n")
    if plot:
        plotting.plot(plot, result, ratios)


def search_ratios(rows: Sequence[TraceRow], scenario: Scenario) -> list[Result]:
    """Replay every ratio of the same workers, since the best need not be the only peak."""
    total, results = scenario.prefill + scenario.decode, []
    for prefill in range(total):
        if sys.stderr.isatty():
            print(f"Ratio {prefill + 1} of {total}", end="\r", file=sys.stderr, flush=True)
        ratio = {"prefill": prefill, "decode": total - prefill}
        results.append(replay(rows, scenario.model_copy(update=ratio)))
    return results


def _parse_scenario(settings: dict[str, Any]) -> Scenario:
    timing = {name: settings.pop(name) for name in Timing.model_fields if name in settings}
    return parse_flags(Scenario, settings | {"timing": parse_flags(Timing, timing)})
