"""The pause of a stream whose worker drains, against that of one which has to be recomputed."""

import argparse
import json
import os
import secrets
import signal
import sys
import time
import urllib.request
from itertools import pairwise
from typing import Any, NamedTuple

from benchmarks.server import START_TIMEOUT_S, serving
from benchmarks.workloads import MODEL
from cluster.cli.bench.prompts import Prompts

PROMPT_TOKENS, OUTPUT_TOKENS, SIGNAL_AFTER = 1500, 100, 10


class Interruption(NamedTuple):
    """What one signal did to a stream."""

    pause_s: float
    recomputed_tokens: int
    text: str


def workers(url: str) -> list[dict[str, Any]]:
    """Once there are two, since the last stream may have ended one."""
    deadline_s = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline_s:
        found = _status(url)
        if [worker["state"] for worker in found] == ["ready"] * 2:
            return found
        time.sleep(0.25)
    raise RuntimeError("a worker was not replaced")


def interrupt(url: str, prompt: object, number: signal.Signals) -> Interruption:
    """The salt keeps every other run's KV from it."""
    before = {worker["id"]: worker["prefilled_tokens"] for worker in workers(url)}
    body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
    data = json.dumps(body | {"stream": True, "cache_salt": secrets.token_hex(8)}).encode()
    headers = {"Content-Type": "application/json"}
    times_s, text = [], ""
    request = urllib.request.Request(f"{url}/v1/completions", data, headers)
    with urllib.request.urlopen(request) as answer:
        for line in (line for line in answer if line.startswith(b"data: {")):
            times_s.append(time.perf_counter())
            text += json.loads(line.removeprefix(b"data: "))["choices"][0]["text"]
            if len(times_s) == SIGNAL_AFTER:
                (victim,) = (worker for worker in _status(url) if worker["sequences"])
                del before[victim["id"]]
                os.kill(victim["pid"], number)
    (survivor,) = (worker for worker in _status(url) if worker["id"] in before)
    recomputed = survivor["prefilled_tokens"] - before[survivor["id"]]
    while victim["id"] in (worker["id"] for worker in _status(url)):
        time.sleep(0.25)
    return Interruption(max(end - start for start, end in pairwise(times_s)), recomputed, text)


def _status(url: str) -> list[dict[str, Any]]:
    with urllib.request.urlopen(f"{url}/status") as answer:
        return list(json.load(answer)["workers"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs, prompts = parser.parse_args().runs, Prompts(0)
    flags = "--device", "cpu", "--dtype", "float32", "--prefill", "0", "--decode", "2"
    with serving(MODEL, *flags, stdout=sys.stderr) as server:
        print("| Drained | Recomputed | Killed | Recomputed | Ratio | Same answer |")
        print("|---|---|---|---|---|---|")
        for number in range(runs):
            prompt = prompts.make(number, PROMPT_TOKENS, 0)
            drained = interrupt(server.url, prompt, signal.SIGTERM)
            killed = interrupt(server.url, prompt, signal.SIGKILL)
            print(
                f"| {drained.pause_s:.2f} s | {drained.recomputed_tokens} | {killed.pause_s:.2f} s"
                f" | {killed.recomputed_tokens} | {drained.pause_s / killed.pause_s:.3f}"
                f" | {drained.text == killed.text} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
