"""A picture of a replay. Importing matplotlib takes a while, so this is loaded only on request."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cluster.replay.report import Figures, describe_cluster, meets_targets, merit, percentile
from cluster.replay.run import Result
from cluster.replay.worker import Outcome
from workers.errors import StartupError

PERIODS = 60


def check_path(path: Path) -> None:
    """Before the replay, so that none is wasted."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise StartupError(f"--plot {path}: end its name with .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise StartupError(f"--plot {path}: there is no folder {path.parent}")


def plot(path: Path, result: Result, ratios: list[Figures]) -> None:
    scenario = result.scenario
    count = 3 + (not scenario.workers) + scenario.adaptive_roles + bool(ratios)
    figure = Figure(figsize=(10, 2.2 * count), layout="constrained")
    figure.suptitle(describe_cluster(scenario), fontsize=10)
    panels = (figure.add_subplot(count, 1, number + 1) for number in range(count))
    if ratios:
        _draw_ratios(next(panels), ratios)
    span_s = result.outcomes[-1].arrival_s or 1.0
    periods: dict[float, list[Outcome]] = defaultdict(list)
    for outcome in result.outcomes:
        period = min(PERIODS - 1, int(outcome.arrival_s / span_s * PERIODS))
        periods[(period + 0.5) * span_s / PERIODS].append(outcome)

    def panel(label: str) -> Axes:
        axes = next(panels)
        axes.set(ylabel=label, xlim=(0, span_s))
        axes.grid(alpha=0.3)
        return axes

    def latency(label: str, of: Callable[[Outcome], float], target_s: float) -> None:
        axes = panel(label)
        for name, share in ("p99", 0.99), ("median", 0.5):
            values = [percentile(list(map(of, some)), share) for some in periods.values()]
            axes.plot(list(periods), values, ".-", label=name)
        axes.axhline(target_s, color="grey", linestyle="--", label="target")
        axes.set_ylim(bottom=0)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))

    def share(label: str, of: Callable[[list[Outcome]], float]) -> None:
        axes = panel(label)
        axes.plot(list(periods), [100 * of(some) for some in periods.values()], ".-")
        axes.set_ylim(-3, 103)

    latency("First token, s", lambda outcome: outcome.ttft_s, scenario.ttft_target_s)
    if not scenario.workers:
        latency("Between tokens, s", lambda outcome: outcome.tbt_s, scenario.tbt_target_s)
    share("Meet the targets, %", lambda some: fmean(meets_targets(o, scenario) for o in some))
    share("Hit rate, %", _hit_rate)
    if scenario.adaptive_roles:
        axes, (times_s, counts) = (
            panel("Prefill workers"),
            zip(*result.prefill_workers, strict=True),
        )
        axes.step([*times_s, max(span_s, times_s[-1])], [*counts, counts[-1]], where="post")
        axes.set_ylim(-0.3, scenario.prefill + scenario.decode)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.axes[-1].set_xlabel("Time of arrival, s")
    try:
        figure.savefig(path)
    except (OSError, RuntimeError) as error:
        raise StartupError(f"cannot write the plot: {error}") from error


def _hit_rate(outcomes: list[Outcome]) -> float:
    return sum(o.cached_tokens for o in outcomes) / sum(o.row.prompt_tokens for o in outcomes)


def _draw_ratios(axes: Axes, ratios: list[Figures]) -> None:
    best = max(ratios, key=merit)
    bars = axes.bar(
        [f"{ratio['prefill']}:{ratio['decode']}" for ratio in ratios],
        [100 * ratio["met_rate"] for ratio in ratios],
        color=["C0" if ratio is best else "lightgrey" for ratio in ratios],
    )
    axes.bar_label(bars, fmt="%.1f")
    axes.set(xlabel="Prefill : decode workers", ylabel="Meet the targets, %", ylim=(0, 112))
