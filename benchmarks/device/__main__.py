"""Measures the engine and the transfer on random weights, as shares of this device's limits."""

import argparse

import torch

from benchmarks.device.bench import Bench
from benchmarks.device.suites import SUITES
from benchmarks.device.table import HEADER, markdown_row

EPILOG = (
    "At full size, experts has the shape of Qwen3-30B-A3B, and the other suites that of"
    " Llama-3.1-8B. A full load is 250 steps of up to 256 staggered greedy requests, with 1,000"
    " tokens in and out. The limit is a step's bytes over the bandwidth of a 1 GiB copy, or its"
    " arithmetic over the rate of a matrix product of side 8,192, whichever takes longer. The"
    " batches of 256 and the experts need a card of 80 GB, and transfer about 40 GiB. What does"
    " not fit is reported as not run."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=EPILOG)
    default = "full" if torch.cuda.is_available() else "tiny"
    parser.add_argument("--shape", choices=["full", "tiny"], default=default)
    summaries = ". ".join(f"{name}: {suite.summary}" for name, suite in SUITES.items())
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES, help=summaries)
    args = parser.parse_args()
    print(HEADER)
    for name in args.suites:
        for measurement in SUITES[name].run(Bench(tiny=args.shape == "tiny")):
            print(markdown_row(measurement), flush=True)


if __name__ == "__main__":
    main()
