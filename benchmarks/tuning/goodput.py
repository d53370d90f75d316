"""The most requests a second at which a config still meets its targets."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from random import Random
from typing import NamedTuple

from benchmarks.tuning.estimates import Efficiency, Estimate
from benchmarks.tuning.points import Point
from cluster.cli.common.trace import Row
from cluster.cli.simulate.report import Figures, summarize
from cluster.cli.simulate.run import replay
from cluster.cli.simulate.scenario import Scenario
from cluster.config.settings import Config

MET_RATE = 0.9
RATES = [2 ** (n / 20) for n in range(-80, 175)]  # from 1 in 16 s to 416 a second, by 3.5%
BLOCK_SIZE = 256


class Traffic(NamedTuple):
    rows: Sequence[Row]
    ttft_target_s: float
    tbt_target_s: float

    def within(self, context_tokens: int) -> "Traffic":
        """Those that a server would take, arriving at random, one a second.

        Recorded times are coarse, and slowing them down would make bursts of that.
        """
        random, now_s, rows = Random(0), 0.0, []
        for row in self.rows:
            if row.prompt_tokens + row.output_tokens <= context_tokens:
                rows.append(row._replace(arrival_s=(now_s := now_s + random.expovariate(1))))
        return self._replace(rows=rows)


class Goodput(NamedTuple):
    requests_per_s: float
    longest_gap_p99_s: float  # at that rate


def goodput(point: Point, config: Config, traffic: Traffic, efficiency: Efficiency) -> Goodput:
    # A real worker holds any one request, however small a share of it the windows keep.
    longest = max(row.prompt_tokens + row.output_tokens for row in traffic.rows) + BLOCK_SIZE
    scenarios = {}
    for role, settings in config.roles.items():
        estimate = Estimate(point, config, settings.tp_size)
        scenarios[role] = Scenario.model_validate(
            {
                "prefill": config.prefill,
                "decode": config.decode,
                "kv_cache_tokens": max(longest, estimate.kv_cache_tokens(traffic.rows)),
                "block_size": BLOCK_SIZE,
                "max_batch_tokens": estimate.batch_tokens,
                "ttft_target_s": traffic.ttft_target_s,
                "tbt_target_s": traffic.tbt_target_s,
                "timing": estimate.timing(traffic.rows, efficiency),
            }
        )

    @cache
    def figures(rate: float) -> Figures:
        scenario = scenarios["decode"].model_copy(update={"speed": rate})
        return summarize(replay(traffic.rows, scenario, scenarios.get("prefill")))

    carried = bisect_left(RATES, True, key=lambda rate: figures(rate)["met_rate"] < MET_RATE)
    if not carried:
        return Goodput(0, 0)
    return Goodput(rate := RATES[carried - 1], figures(rate)["longest_gap_p99_s"])
