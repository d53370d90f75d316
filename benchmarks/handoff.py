"""How long a hand-off goes on after its prefill has ended, while both workers are busy."""

import argparse
import json
import secrets
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from statistics import quantiles

from benchmarks.server import serving
from benchmarks.workloads import MODEL
from cluster.cli.bench.prompts import Prompts

IN_FLIGHT, PROMPT_TOKENS, OUTPUT_TOKENS = 4, 300, 8


def transfer_shares(url: str, requests: int = 40) -> list[float]:
    """Each request's `transfer_s` over its `prefill_s`, after one round that connects the two."""
    prompts = Prompts(secrets.randbits(64))

    def share(number: int) -> float:
        body = {"prompt": prompts.make(number, PROMPT_TOKENS, 0), "max_tokens": OUTPUT_TOKENS}
        data = json.dumps(body | {"ignore_eos": True, "return_timings": True}).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/v1/completions", data, headers)
        with urllib.request.urlopen(request) as answer:
            (timings,) = json.load(answer)["timings"]
        return float(timings["transfer_s"] / timings["prefill_s"])

    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        return list(pool.map(share, range(IN_FLIGHT + requests)))[IN_FLIGHT:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    with serving(MODEL, "--device", "cpu", "--disaggregate", "always", stdout=sys.stderr) as server:
        for _ in range(runs):
            deciles = quantiles(transfer_shares(server.url), n=10)
            print(f"Transfer over prefill: {deciles[4]:.3f} at the median, {deciles[8]:.3f} at p90")


if __name__ == "__main__":
    main()
