"""A picture of a run."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from matplotlib.ticker import MaxNLocator

from cluster.cli.bench.outcome import BenchResult
from cluster.cli.bench.report import time_span
from cluster.cli.common.chart import PERIODS, Chart, add_legend
from cluster.ingress.planner import Targets


def plot(path: Path, title: str, outcomes: Sequence[BenchResult], targets: Targets) -> None:
    start_s, end_s = time_span(outcomes)
    chart = Chart(title, panels=4, span_s=end_s - start_s)
    succeeded = [outcome for outcome in outcomes if not outcome.error]
    chart.latency(
        "First token, s", ((o.due_s - start_s, o.ttft_s) for o in succeeded), targets.ttft_s
    )
    between = ((o.due_s - start_s, o.tbt_s) for o in succeeded if o.output_tokens > 1)
    chart.latency("Mean between tokens, s", between, targets.tbt_s)
    _draw_throughput(chart, succeeded, start_s)
    _draw_requests(chart, outcomes, start_s)
    chart.save(path, "Time, s. A request's latencies are drawn at the time it was due.")


def _draw_throughput(chart: Chart, outcomes: Sequence[BenchResult], start_s: float) -> None:
    edges_s, tokens = np.linspace(0, chart.span_s, PERIODS + 1), np.zeros(PERIODS)
    for outcome in outcomes:
        chunks, _ = np.histogram(np.array(outcome.chunks_s) - start_s, edges_s)
        tokens += chunks * outcome.output_tokens / len(outcome.chunks_s)
    axes = chart.timeline("Output tokens/s")
    axes.stairs(tokens / edges_s[1], edges_s, fill=True, alpha=0.7)
    axes.set_ylim(bottom=0)


def _draw_requests(chart: Chart, outcomes: Sequence[BenchResult], start_s: float) -> None:
    axes = chart.timeline("Requests")

    def count(label: str, color: str, changes: list[tuple[float, int]]) -> None:
        times_s, steps = zip((start_s, 0), *sorted(changes), strict=True)
        times = [time_s - start_s for time_s in times_s] + [chart.span_s]
        axes.step(times, list(accumulate([*steps, 0])), where="post", label=label, color=color)

    begins, ends = [(o.due_s, 1) for o in outcomes], [(o.ended_s, -1) for o in outcomes]
    count("due, not ended", "C0", begins + ends)
    if failures := [(o.ended_s, 1) for o in outcomes if o.error]:
        count("failed so far", "C3", failures)
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_locator(MaxNLocator(nbins=5, integer=True))
    add_legend(axes)
