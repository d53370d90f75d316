"""The figures of a run, and their text."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from cluster.cli.bench.outcome import BenchResult
from cluster.cli.common.percentile import percentile
from cluster.ingress.planner import Targets

Figures = dict[str, Any]

DEFAULT_TARGETS = Targets(2, 0.05)

_QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
_LATENCIES = {
    "ttft": "First token",
    "gap": "Between tokens",
    "tbt": "Between tokens, request's mean",
    "latency": "Whole request",
}
_LINES = {
    "Requests": "{requests:,} in {duration_s:,.1f} s, of which {failed:,} failed",
    "Tokens": "{prompt_tokens:,} in, of which {cached_tokens:,} cached, and {output_tokens:,} out",
    "Throughput": "{requests_per_s:,.2f} requests/s, {tokens_per_s:,.1f} output tokens/s",
    "Goodput": "{good_requests_per_s:,.2f} requests/s, {good_tokens_per_s:,.1f} output tokens/s",
    "Targets": "{ttft_target_s:g} s to the first token, {tbt_target_s:g} s between tokens: "
    "met by {met_rate:.1%}",
}


def meets_targets(outcome: BenchResult, targets: Targets) -> bool:
    return not outcome.error and outcome.ttft_s <= targets.ttft_s and outcome.tbt_s <= targets.tbt_s


def time_span(outcomes: Sequence[BenchResult]) -> tuple[float, float]:
    """Return when the first request was due, and when the last had ended."""
    ends_s = (max([o.due_s, o.ended_s, *o.chunks_s[-1:]]) for o in outcomes)
    return min((o.due_s for o in outcomes), default=0.0), max(ends_s, default=0.0)


def summarize(outcomes: Sequence[BenchResult], targets: Targets = DEFAULT_TARGETS) -> Figures:
    """Compute a run's figures.

    A failed request takes time and misses the targets, but adds no tokens and no latency.
    """
    succeeded = [outcome for outcome in outcomes if not outcome.error]
    good = [outcome for outcome in succeeded if meets_targets(outcome, targets)]
    start_s, end_s = time_span(outcomes)
    per_s = 1 / (end_s - start_s) if end_s > start_s else 0.0
    output_tokens = sum(outcome.output_tokens for outcome in succeeded)
    return {
        "requests": len(outcomes),
        "failed": len(outcomes) - len(succeeded),
        "duration_s": end_s - start_s,
        "prompt_tokens": sum(outcome.prompt_tokens for outcome in succeeded),
        "cached_tokens": sum(outcome.cached_tokens for outcome in succeeded),
        "output_tokens": output_tokens,
        "requests_per_s": len(succeeded) * per_s,
        "tokens_per_s": output_tokens * per_s,
        "ttft_target_s": targets.ttft_s,
        "tbt_target_s": targets.tbt_s,
        "met_rate": len(good) / max(1, len(outcomes)),
        "good_requests_per_s": len(good) * per_s,
        "good_tokens_per_s": sum(outcome.output_tokens for outcome in good) * per_s,
        **_distribution("ttft", [outcome.ttft_s for outcome in succeeded]),
        **_distribution("gap", [gap_s for outcome in succeeded for gap_s in outcome.gaps_s]),
        **_distribution(
            "tbt", [outcome.tbt_s for outcome in succeeded if outcome.output_tokens > 1]
        ),
        **_distribution("latency", [outcome.chunks_s[-1] - outcome.due_s for outcome in succeeded]),
        "errors": _errors_by_kind(outcomes),
    }


def format_figures(figures: Figures) -> str:
    totals = [f"{label:<12}{form.format(**figures)}" for label, form in _LINES.items()]
    columns = "mean", *_QUANTILES
    latencies = [
        f"{label:<31}" + "".join(f" {1e3 * figures[f'{key}_{c}_s']:9,.1f}" for c in columns)
        for key, label in _LATENCIES.items()
        if figures[f"{key}_mean_s"] is not None
    ]
    errors = [
        f"{kind:<14}{error['count']:>7,}  {error['first']}"
        for kind, error in figures["errors"].items()
    ]
    tables = {
        f"{'Milliseconds':<31}" + "".join(f"{column:>10}" for column in columns): latencies,
        f"{'Error':<14}{'count':>7}  the first": errors,
    }
    sections = [totals, *([heading, *rows] for heading, rows in tables.items() if rows)]
    return "\n\n".join("\n".join(lines) for lines in sections)


def _distribution(name: str, values_s: list[float]) -> dict[str, float | None]:
    """Return the mean and percentiles. With no values they are None, as 0 passes any check."""
    values_s.sort()  # once, for there may be millions
    return {f"{name}_mean_s": fmean(values_s) if values_s else None} | {
        f"{name}_{column}_s": percentile(values_s, quantile) if values_s else None
        for column, quantile in _QUANTILES.items()
    }


def _errors_by_kind(outcomes: Sequence[BenchResult]) -> dict[str, dict[str, Any]]:
    errors: dict[str, dict[str, Any]] = {}
    for outcome in outcomes:
        if outcome.error:
            kind, _, particulars = outcome.error.partition(": ")
            errors.setdefault(kind, {"count": 0, "first": particulars})["count"] += 1
    return errors
