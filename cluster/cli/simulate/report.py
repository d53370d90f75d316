"""The figures of a replay, and their text."""

from statistics import fmean

from cluster.cli.common.percentile import percentile
from cluster.cli.simulate.outcome import Outcome
from cluster.cli.simulate.run import Result
from cluster.cli.simulate.scenario import Scenario

Figures = dict[str, float]

_LINES = {
    "requests": ("Requests", "{:,}"),
    "hit_rate": ("Prompt tokens not computed", "{:.1%}"),
    "fetch_rate": ("Prompt tokens fetched from a peer", "{:.1%}"),
    "ttft_mean_s": ("Time to first token, mean", "{:.3f} s"),
    "ttft_p50_s": ("Time to first token, median", "{:.3f} s"),
    "ttft_p99_s": ("Time to first token, p99", "{:.3f} s"),
    "tbt_mean_s": ("Time between tokens, mean", "{:.4f} s"),
    "tbt_p99_s": ("Time between tokens, p99", "{:.4f} s"),
    "longest_gap_p99_s": ("Longest gap in a stream, p99", "{:.3f} s"),
    "split_rate": ("Requests split", "{:.1%}"),
    "preemptions": ("Preemptions", "{:,}"),
    "role_changes": ("Role changes", "{:,}"),
    "met_rate": ("Requests that meet the targets", "{:.1%}"),
}


def meets_targets(outcome: Outcome, scenario: Scenario) -> bool:
    return outcome.ttft_s <= scenario.ttft_target_s and outcome.tbt_s <= scenario.tbt_target_s


def summarize(result: Result) -> Figures:
    outcomes, scenario = result.outcomes, result.scenario
    tokens = sum(outcome.row.prompt_tokens for outcome in outcomes)
    ttfts_s = [outcome.ttft_s for outcome in outcomes]
    figures = {
        "requests": len(outcomes),
        "hit_rate": sum(outcome.cached_tokens for outcome in outcomes) / tokens,
        "fetch_rate": result.fetched_tokens / tokens,
        "ttft_mean_s": fmean(ttfts_s),
        "ttft_p50_s": percentile(ttfts_s, 0.5),
        "ttft_p99_s": percentile(ttfts_s, 0.99),
        "met_rate": fmean(meets_targets(outcome, scenario) for outcome in outcomes),
    }
    if scenario.workers:
        return figures
    tbts_s = [outcome.tbt_s for outcome in outcomes if outcome.row.output_tokens > 1] or [0.0]
    return figures | {
        "prefill": scenario.prefill,
        "decode": scenario.decode,
        "tbt_mean_s": fmean(tbts_s),
        "tbt_p99_s": percentile(tbts_s, 0.99),
        "longest_gap_p99_s": percentile([outcome.longest_gap_s for outcome in outcomes], 0.99),
        "split_rate": fmean(outcome.is_split for outcome in outcomes),
        "preemptions": result.preemptions,
        "role_changes": len(result.prefill_workers) - 1,
    }


def ranking_key(figures: Figures) -> tuple[float, float]:
    """Rank a ratio by the requests that meet the targets, and then by its mean first token."""
    return figures["met_rate"], -figures["ttft_mean_s"]


def describe_targets(scenario: Scenario) -> str:
    between = "" if scenario.workers else f", {scenario.tbt_target_s:g} s between tokens"
    return f"{scenario.ttft_target_s:g} s to the first token{between}"


def describe_cluster(scenario: Scenario) -> str:
    decode = "" if scenario.workers else f" and {scenario.decode} decode"
    start = " at first" if scenario.adaptive_roles else ""
    workers = f"{scenario.workers or scenario.prefill} prefill{decode}{start}"
    return f"Workers: {workers}. Policy: {scenario.policy}. Targets: {describe_targets(scenario)}."


def format_figures(figures: Figures) -> str:
    return "\n".join(
        f"  {label:<36}{form.format(figures[key]):>10}"
        for key, (label, form) in _LINES.items()
        if key in figures
    )


def format_ratios(ratios: list[Figures]) -> str:
    best = max(ratios, key=ranking_key)
    lines = ["Prefill  Decode     Met    Hits  TTFT mean  TTFT p99   TBT mean"]
    form = (
        "{prefill:7}{decode:8}{met_rate:8.1%}{hit_rate:8.1%}{ttft_mean_s:9.2f} s"
        "{ttft_p99_s:8.2f} s{tbt_mean_s:9.4f} s"
    )
    return "\n".join(lines + [form.format(**r) + "  best" * (r is best) for r in ratios])
