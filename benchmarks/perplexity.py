"""Measures a model's perplexity on a text, with and without the FP8 cache."""

import argparse
import math
import statistics
import sys
from pathlib import Path

from benchmarks.decoding import call
from benchmarks.server import serving
from benchmarks.workloads import MODEL

CHARACTERS_PER_TOKEN = 16  # at most, in prose; the rest of a long text is not tokenized


def window_losses(url: str, text: str, windows: int, length: int) -> list[float]:
    """The mean negative logprob in each window. Its first token is given, and nothing before it."""
    body = {"prompt": text[: CHARACTERS_PER_TOKEN * windows * length], "add_special_tokens": False}
    tokens = call(f"{url}/tokenize", body)["tokens"]
    if len(tokens) < windows * length:
        sys.exit(f"the text has {len(tokens)} tokens, and the windows need {windows * length}")
    losses = []
    for start in range(0, windows * length, length):
        prompt = tokens[start : start + length]
        body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0}
        (choice,) = call(f"{url}/v1/completions", body)["choices"]
        losses.append(-statistics.fmean(choice["logprobs"]["token_logprobs"][1:]))
    return losses


def table(plain: list[float], fp8: list[float]) -> str:
    changes = [b - a for a, b in zip(plain, fp8, strict=True)]
    error = statistics.stdev(changes) / math.sqrt(len(changes))
    before, after = (math.exp(statistics.fmean(losses)) for losses in (plain, fp8))
    return (
        "| Perplexity | With the FP8 cache | Change | Its standard error |\n|---|---|---|---|\n"
        f"| {before:.3f} | {after:.3f} | {after / before - 1:+.2%} | {error:.2%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `baton serve`.")
    parser.add_argument("text", type=Path, help="in UTF-8; it is read from its start")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--window-tokens", type=int, default=1024)
    args, flags = parser.parse_known_args()
    if min(args.windows, args.window_tokens) < 2:
        parser.error("--windows and --window-tokens must be 2 or more")
    try:
        text = args.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")

    losses = []
    for cache in "auto", "fp8":
        own = "--prefill", "0", *flags, "--kv-cache-dtype", cache
        with serving(args.model, *own, stdout=sys.stderr) as server:
            losses.append(window_losses(server.url, text, args.windows, args.window_tokens))
    print(table(*losses))


if __name__ == "__main__":
    main()
