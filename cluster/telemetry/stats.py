"""What one ingress has served since it started."""

from bisect import bisect_left
from typing import get_args

from msgspec import Struct, field

from cluster.telemetry.timeline import STAGES, Outcome, Timeline

RECENT_REQUESTS = 50
# From 1 ms to 750 s, each at most half as much again as the last.
BOUNDS_S = tuple(
    round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 1.5, 2, 2.5, 3.5, 5, 7.5)
)
LATENCIES = "first_token", "between_tokens", "whole", *STAGES


class Histogram(Struct):
    """Counts of durations by upper bound. The last count is of those above every bound."""

    bounds: tuple[float, ...] = BOUNDS_S
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_S) + 1))
    sum: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.sum += seconds


class Counts(Struct):
    """An ingress's counters. `/status` shows them under these names."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    split: int = 0  # attempts whose prefill ran on another worker than their decoding
    unsplit: int = 0
    loans: int = 0  # attempts that were told to fetch a peer prefix
    recoveries: int = 0  # attempts that lost their worker
    handovers: int = 0  # attempts that were moved off a draining worker
    migrations: int = 0  # attempts that went on from KV that was copied while they ran
    pauses: int = 0  # streams that were paused as their client was not reading


class IngressStats(Struct):
    """An ingress's counters, latency histograms and latest timelines."""

    counts: Counts = field(default_factory=Counts)
    outcomes: dict[Outcome, int] = field(
        default_factory=lambda: dict.fromkeys(get_args(Outcome), 0)
    )
    latencies: dict[str, Histogram] = field(
        default_factory=lambda: {name: Histogram() for name in LATENCIES}
    )
    recent: list[Timeline] = []

    def on_placed(self, is_split: bool, has_peer_prefix: bool) -> None:
        if is_split:
            self.counts.split += 1
        else:
            self.counts.unsplit += 1
        if has_peer_prefix:
            self.counts.loans += 1

    def record(self, timeline: Timeline) -> None:
        assert timeline.outcome
        self.outcomes[timeline.outcome] += 1
        self.recent.append(timeline)
        del self.recent[:-RECENT_REQUESTS]
        if timeline.outcome in ("stop", "length"):  # one that was cut short would look quick
            self.latencies["whole"].add(sum(span.seconds for span in timeline.spans))
            for stage in STAGES:
                self.latencies[stage].add(timeline.seconds_in(stage))
