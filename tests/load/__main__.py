"""Runs the load of these tests against a cluster of your own. Cause faults while it runs."""

import argparse
import asyncio
import json
import os
import sys
import time
from urllib.request import Request, urlopen

from cluster.cli.bench.report import format_figures, summarize
from cluster.config.api_keys import API_KEY_VARIABLE
from tests.load.traffic import STREAMS, Traffic, answer_alone, make_calls
from workers.config.errors import StartupError

TOLERANCES = {"float32": 1e-3, "float16": 0.1, "bfloat16": 0.5}  # for a token's logprob
SETTLE_S = 90  # longer than any quarantine


def workers(url, key):
    request = Request(f"{url}/status", headers={"Authorization": f"Bearer {key}"})
    with urlopen(request, timeout=30) as response:
        return json.load(response)["workers"]


def blocks_left_in_use(url, key):
    for _ in range(SETTLE_S):
        answers = workers(url, key)
        pools = [pool for worker in answers for pool in worker["pools"]]
        if not (blocks := sum(pool["held"] + pool["pinned"] for pool in pools)) and answers:
            break
        time.sleep(1)
    print(f"{len(answers)} workers answer, and have {blocks} blocks in use")
    return blocks or not answers


def run(urls, requests, streams):
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    calm = asyncio.run(answer_alone(urls[0], key, make_calls()))
    if errors := [outcome.error for outcome in calm if outcome.error]:
        raise StartupError(f"a request failed before the load began: {errors[0]}")
    tolerance = TOLERANCES[workers(urls[0], key)[0]["dtype"]]
    print(f"Sending {requests} requests, {streams} at a time", flush=True)
    with Traffic(urls, key, calm, requests, streams) as traffic:
        pass
    print(format_figures(summarize(traffic.outcomes)))
    wrong, parted = len(traffic.wrong_answers(tolerance)), len(traffic.parted_answers())
    print(f"\n{parted} answers have other tokens than the calm ones, and {wrong} are wrong")
    return bool(blocks_left_in_use(urls[0], key) or traffic.failures() or wrong)


def main():
    tolerances = ", ".join(f"{tolerance:g} in {dtype}" for dtype, tolerance in TOLERANCES.items())
    epilog = (
        "Each answer is compared with the one that its request got alone. Logprobs must agree"
        f" within {tolerances}, so serve with --dtype float32 for a strict test."
    )
    parser = argparse.ArgumentParser(
        prog="python -m tests.load", description=__doc__, epilog=epilog
    )
    parser.add_argument("urls", nargs="+", metavar="URL", help="a load balancer, or each ingress")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--streams", type=int, default=STREAMS)
    args = parser.parse_args()
    if min(args.requests, args.streams) < 1:
        parser.error("--requests and --streams must be 1 or more")
    urls = [url.rstrip("/").removesuffix("/v1") for url in args.urls]
    try:
        sys.exit(run(urls, args.requests, args.streams))
    except (StartupError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
