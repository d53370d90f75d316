"""Panels over the time of a run. Importing matplotlib takes a while, so load this on request."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from cluster.cli.common.percentile import percentile
from workers.config.errors import StartupError

PERIODS = 60

T = TypeVar("T")


def check_path(path: Path) -> None:
    """Refuse a path that no plot can be saved to. Call it before the run, to waste none."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise StartupError(f"--plot {path}: end its name with .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise StartupError(f"--plot {path}: there is no folder {path.parent}")


class Chart:
    """A figure of panels that share the run's time axis, added from the top down.

    A point is a time and what happened then.
    """

    def __init__(self, title: str, panels: int, span_s: float) -> None:
        self._figure = Figure(figsize=(10, 2.2 * panels), layout="constrained")
        self._figure.suptitle(title, fontsize=10, parse_math=False)
        self._panels = panels
        self.span_s = span_s or 1.0

    def panel(self) -> Axes:
        return self._figure.add_subplot(self._panels, 1, len(self._figure.axes) + 1)

    def timeline(self, label: str) -> Axes:
        axes = self.panel()
        axes.set(ylabel=label, xlim=(0, self.span_s))
        axes.grid(alpha=0.3)
        return axes

    def latency(self, label: str, points: Iterable[tuple[float, float]], target_s: float) -> None:
        axes, periods = self.timeline(label), self._by_period(points)
        for name, share in ("p99", 0.99), ("median", 0.5):
            values = [percentile(some, share) for some in periods.values()]
            axes.plot(list(periods), values, ".-", label=name)
        axes.axhline(target_s, color="grey", linestyle="--", label="target")
        axes.set_ylim(0, 1.08 * axes.dataLim.ymax)
        add_legend(axes)

    def share(
        self, label: str, points: Iterable[tuple[float, T]], of: Callable[[list[T]], float]
    ) -> None:
        axes, periods = self.timeline(label), self._by_period(points)
        axes.plot(list(periods), [100 * of(some) for some in periods.values()], ".-")
        axes.set_ylim(-3, 103)

    def save(self, path: Path, time_label: str) -> None:
        self._figure.axes[-1].set_xlabel(time_label)
        try:
            self._figure.savefig(path)
        except (OSError, RuntimeError) as error:
            raise StartupError(f"cannot write the plot: {error}") from error

    def _by_period(self, points: Iterable[tuple[float, T]]) -> dict[float, list[T]]:
        periods = defaultdict(list)
        for time_s, value in points:
            period = min(PERIODS - 1, int(time_s / self.span_s * PERIODS))
            periods[(period + 0.5) * self.span_s / PERIODS].append(value)
        return dict(sorted(periods.items()))


def add_legend(axes: Axes) -> None:
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
