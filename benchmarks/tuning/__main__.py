"""Searches the settings of the large models in `configs/`, on GPUs that are a timing model."""

import argparse
import sys
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.tuning.estimates import Efficiency
from benchmarks.tuning.goodput import Traffic, goodput
from benchmarks.tuning.points import POINTS, Point
from benchmarks.tuning.search import Result, tune
from cluster.cli.common.trace import read_trace
from cluster.config.settings import Config
from workers.config.errors import StartupError

SHORT_REQUESTS, SHORT_TTFT_S = 4000, 2
LONG_REQUESTS, LONG_TTFT_S = 1200, 10
TBT_S = 0.05
HEADER = "File", "Prefill", "Decode", "Other settings", "Short prompts", "Long prompts"


def describe(point: Point, result: Result) -> str:
    config = result.config
    roles = {role: f"{s.workers} of {s.tp_size}" for role, s in config.roles.items()}
    tuned = {"max_batch_tokens", "typical_context_tokens"}
    others = config.model_dump(include=tuned, exclude_none=True)
    cells = [f"`{point.file}`", roles.get("prefill", "none"), roles["decode"]]
    cells.append(", ".join(f"`{name}: {value}`" for name, value in others.items()))
    cells += [f"{g.requests_per_s:.3g}/s, {g.longest_gap_p99_s:.2f} s" for g in result.goodputs]
    return f"| {' | '.join(cells)} |"


def measure(
    pool: Executor,
    point: Point,
    traffics: list[Traffic],
    efficiency: Efficiency,
    configs: list[Config],
) -> list[Result]:
    pending = [[pool.submit(goodput, point, c, t, efficiency) for t in traffics] for c in configs]
    results = []
    for config, futures in zip(configs, pending, strict=True):
        results.append(Result(config, [future.result() for future in futures]))
        print(describe(point, results[-1]), file=sys.stderr)
    return results


def share(text: str) -> float:
    if not 0 < (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError("it must be above 0 and at most 1")
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("short", type=Path, help="a trace of short prompts")
    parser.add_argument("long", type=Path, help="a trace of long prompts")
    parser.add_argument("--only", choices=[point.file for point in POINTS])
    for name, default in Efficiency()._asdict().items():
        parser.add_argument(f"--{name}", type=share, default=default, help="share of the peak")
    args = parser.parse_args()
    efficiency = Efficiency(args.arithmetic, args.bandwidth)
    traces = [
        Traffic(read_trace(args.short)[:SHORT_REQUESTS], SHORT_TTFT_S, TBT_S),
        Traffic(read_trace(args.long)[:LONG_REQUESTS], LONG_TTFT_S, TBT_S),
    ]
    lines = [f"| {' | '.join(HEADER)} |", "|---" * len(HEADER) + "|"]
    with ProcessPoolExecutor() as pool:
        for point in (point for point in POINTS if args.only in (None, point.file)):
            context = point.read_config().max_model_len
            assert context
            traffics = [traffic.within(context) for traffic in traces]
            if not all(traffic.rows for traffic in traffics):
                raise StartupError(f"a trace has no request within the context of {point.file}")
            results = tune(point, partial(measure, pool, point, traffics, efficiency))
            lines += [describe(point, result) for result in results]
    print("\n".join(lines))


if __name__ == "__main__":
    try:
        main()
    except StartupError as error:
        sys.exit(f"error: {error}")
