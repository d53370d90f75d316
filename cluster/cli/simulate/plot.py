"""The chart that `--plot` draws."""

from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from cluster.cli.common.chart import Chart
from cluster.cli.simulate.outcome import Outcome
from cluster.cli.simulate.report import Figures, describe_cluster, meets_targets, ranking_key
from cluster.cli.simulate.run import Result


def plot(path: Path, result: Result, ratios: list[Figures]) -> None:
    scenario, points = result.scenario, [(o.arrival_s, o) for o in result.outcomes]
    panels = 3 + (not scenario.workers) + scenario.adaptive_roles + bool(ratios)
    chart = Chart(describe_cluster(scenario), panels, span_s=result.outcomes[-1].arrival_s)
    if ratios:
        _draw_ratios(chart.panel(), ratios)
    chart.latency("First token, s", ((t, o.ttft_s) for t, o in points), scenario.ttft_target_s)
    if not scenario.workers:
        chart.latency("Between tokens, s", ((t, o.tbt_s) for t, o in points), scenario.tbt_target_s)
    chart.share("Meet the targets, %", ((t, meets_targets(o, scenario)) for t, o in points), fmean)
    chart.share("Hit rate, %", points, _hit_rate)
    if scenario.adaptive_roles:
        axes = chart.timeline("Prefill workers")
        times_s, counts = zip(*result.prefill_workers, strict=True)
        axes.step([*times_s, max(chart.span_s, times_s[-1])], [*counts, counts[-1]], where="post")
        axes.set_ylim(-0.3, scenario.prefill + scenario.decode)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    chart.save(path, "Time of arrival, s")


def _hit_rate(outcomes: list[Outcome]) -> float:
    return sum(o.cached_tokens for o in outcomes) / sum(o.row.prompt_tokens for o in outcomes)


def _draw_ratios(axes: Axes, ratios: list[Figures]) -> None:
    best = max(ratios, key=ranking_key)
    bars = axes.bar(
        [f"{ratio['prefill']}:{ratio['decode']}" for ratio in ratios],
        [100 * ratio["met_rate"] for ratio in ratios],
        color=["C0" if ratio is best else "lightgrey" for ratio in ratios],
    )
    axes.bar_label(bars, fmt="%.1f")
    axes.set(xlabel="Prefill : decode workers", ylabel="Meet the targets, %", ylim=(0, 112))
