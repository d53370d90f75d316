"""Measures the engine and the transfer on random weights, as shares of this device's limits."""

import argparse

import torch

from benchmarks.device.bench import Bench
from benchmarks.device.suites import SUITES
from benchmarks.device.table import HEADER, markdown_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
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
