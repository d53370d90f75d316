"""Runs the standard workloads on Baton, colocated and split, or on the server at a URL."""

import argparse
import asyncio
import statistics
import sys

from benchmarks.limit import limits
from benchmarks.server import serving
from benchmarks.workloads import MODEL, WARM_UP, WORKLOADS
from cluster.cli.bench.client import connect
from cluster.cli.bench.report import Figures, format_figures

TOPOLOGIES = {"colocated": ["--prefill", "0"], "split": ["--disaggregate", "always"]}

Results = dict[str, list[Figures]]


async def measure(url: str, model: str, workloads: list[str], runs: int) -> Results:
    results: Results = {name: [] for name in workloads}
    async with connect(url, model) as client:
        await WARM_UP.run(client.stream)
        for name in workloads * runs:
            results[name].append(await WORKLOADS[name].run(client.stream))
            print(name, format_figures(results[name][-1]), "", sep="\n", file=sys.stderr)
    return results


def print_table(results: dict[str, Results], limit: dict[str, float]) -> None:
    print("| Server | Workload | Tokens/s | Of the limit | First token, ms | Between tokens, ms |")
    print("|---|---|---|---|---|---|")
    for server, by_workload in results.items():
        for name, runs in by_workload.items():
            rate = statistics.median(run["tokens_per_s"] for run in runs)
            share = f"{rate / limit[name]:.0%} of {limit[name]:.0f}" if name in limit else ""
            first_ms = 1e3 * statistics.median(run["ttft_p50_s"] for run in runs)
            between_ms = 1e3 * statistics.median(run["gap_p50_s"] for run in runs)
            cells = server, name, f"{rate:.1f}", share, f"{first_ms:.0f}", f"{between_ms:.0f}"
            print("|", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="measure this server, and start none")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu", help="of the servers that are started")
    parser.add_argument("--topologies", nargs="+", choices=TOPOLOGIES, default=list(TOPOLOGIES))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--runs", type=int, default=3, help="the table has their medians")
    args = parser.parse_args()

    limit = limits() if args.model == MODEL and args.device == "cpu" else {}
    results = {}
    if args.url:
        results[args.url] = asyncio.run(measure(args.url, args.model, args.workloads, args.runs))
    for name in [] if args.url else args.topologies:
        flags = "--device", args.device, *TOPOLOGIES[name]
        with serving(args.model, *flags, stdout=sys.stderr) as server:
            results[name] = asyncio.run(measure(server.url, args.model, args.workloads, args.runs))
    print_table(results, limit)


if __name__ == "__main__":
    main()
