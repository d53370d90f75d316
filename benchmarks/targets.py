"""Measures Baton beside its peers on this CPU, and prints each figure against its target."""

import argparse
import asyncio
import contextlib
import math
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import TypeVar

import torch

from benchmarks import host, ingress
from benchmarks.device.transfer import write_bytes_per_s
from benchmarks.limit import limits
from benchmarks.peers import CORES, KV_GIB, Contender, llama_cpp, vllm
from benchmarks.server import serving
from benchmarks.workloads import MODEL, WARM_UP, WORKLOADS, Stream, interference, lone_prompts
from workers.backends.cpu.backend import has_bfloat16_instructions

DTYPE = "bfloat16" if has_bfloat16_instructions() else "float32"
TOKEN_BYTES = 30 * 3 * 2 * 64 * getattr(torch, DTYPE).itemsize
BLOCK_BYTES = 16 * TOKEN_BYTES
KV_TOKENS = (KV_GIB << 30) // TOKEN_BYTES
COLOCATED, SPLIT = ("--prefill", "0"), ("--disaggregate", "always")
CHUNKS = 16, 32, 64, 128, 256, 512

T = TypeVar("T")


class Table:
    """Each figure is the median of the samples under its name."""

    def __init__(self) -> None:
        self._samples: dict[tuple[str, str], list[float]] = defaultdict(list)

    def add(self, server: str, measure: str, value: float) -> None:
        print(f"{server}, {measure}: {value:.4g}", file=sys.stderr, flush=True)
        self._samples[server, measure].append(value)

    def figure(self, server: str, measure: str) -> float:
        return median(self._samples[server, measure] or [math.nan])

    def compare(
        self, measure: str, ours: str, other: str, least: float = 0, most: float = 0
    ) -> None:
        own, theirs = self._samples[ours, measure], self._samples[other, measure]
        cells = ["not run", "", f"{least or most:.2f}", ""]
        if theirs:
            ratio = median(own) / median(theirs)
            is_met = ratio >= least if least else ratio <= most
            target = f"{'≥' if least else '≤'} {least or most:.2f}"
            cells = [f"{median(theirs):,.2f}", f"{ratio:.2f}", target, "yes" if is_met else "no"]
        row = measure, ours, f"{median(own):,.2f}", other, *cells
        print("|", " | ".join(row), "|", flush=True)

    def show(self, measure: str, ours: str, other: str) -> None:
        """For a figure that has no target."""
        own, theirs = self.figure(ours, measure), self.figure(other, measure)
        row = measure, ours, f"{own:,.2f}", other, f"{theirs:,.2f}", f"{own / theirs:.2f}", "", ""
        print("|", " | ".join(row), "|", flush=True)


@contextlib.contextmanager
def baton(*flags: str) -> Iterator[Contender]:
    started_s = time.perf_counter()
    settings = "--device", "cpu", "--kv-cache-tokens", str(KV_TOKENS)
    with serving(MODEL, *settings, *flags, stdout=sys.stderr) as server:
        yield Contender([server], started_s)


def on(contender: Contender, work: Callable[[Stream], Awaitable[T]]) -> T:
    async def run() -> T:
        async with contender.connected() as stream:
            return await work(stream)

    return asyncio.run(run())


def throughput(table: Table, args: argparse.Namespace) -> None:
    def start(name: str, contender: Contender) -> None:
        on(contender, lone_prompts(8).run)
        table.add(name, "Start to first token, s", time.perf_counter() - contender.started_s)

    def measure(name: str, contender: Contender) -> None:
        on(contender, WARM_UP.run)
        rates = {key: on(contender, load.run)["tokens_per_s"] for key, load in WORKLOADS.items()}
        for workload, rate in rates.items():
            table.add(name, f"{workload}, tokens/s", rate)
        table.add(name, "W5, share of the greedy rate", rates["W5"] / rates["W5 greedy"])
        if "split" in name:
            size = sum(server.memory_bytes() for server in contender.servers)
            table.add(name, "Memory, GiB", size / 2**30)

    quick = {"colocated": partial(baton, *COLOCATED), "split": partial(baton, *SPLIT)}
    if args.llama_cpp:
        quick["llama.cpp"] = partial(llama_cpp, args.llama_cpp, args.gguf)
    with contextlib.ExitStack() as stack:
        peers = {}
        if args.vllm and args.first_start:
            with vllm(args.vllm, DTYPE, split=False) as contender:
                on(contender, WARM_UP.run)
        # These take minutes to start, so they are suspended between their turns.
        for name in ("vLLM", "vLLM, split") if args.vllm else ():
            peers[name] = stack.enter_context(vllm(args.vllm, DTYPE, split="split" in name))
            start(name, peers[name])
            peers[name].suspend()
        for _ in range(args.runs):
            for workload, rate in limits().items():
                table.add("the limit", f"{workload}, tokens/s", rate)
            for name, launch in quick.items():
                with launch() as contender:
                    start(name, contender)
                    measure(name, contender)
            for name, peer in peers.items():
                peer.resume()
                measure(name, peer)
                peer.suspend()
    # Without bfloat16 instructions, vLLM is already near the limit under load.
    split_lead = 2 if DTYPE == "bfloat16" else 1.1
    table.compare("W1, tokens/s", "colocated", "the limit", least=0.7)
    table.compare("W1, tokens/s", "colocated", "llama.cpp", least=1.15)
    table.compare("W2, tokens/s", "colocated", "the limit", least=0.75)
    for workload, lead in ("W2", 1.3), ("W3", 1.5):
        table.compare(f"{workload}, tokens/s", "colocated", "vLLM", least=lead)
    table.add("1", "W5, share of the greedy rate", 1)
    table.compare("W5, share of the greedy rate", "colocated", "1", least=0.95)
    for other in "vLLM", "llama.cpp":
        table.compare("W5, tokens/s", "colocated", other, least=2)
    for workload in "W1", "W2", "W3", "W5":
        table.compare(f"{workload}, tokens/s", "split", "vLLM, split", least=split_lead)
    table.compare("Start to first token, s", "colocated", "vLLM", most=1 / 5)
    table.compare("Memory, GiB", "split", "vLLM, split", most=1 / 2)


def splitting(table: Table, args: argparse.Namespace) -> None:
    """Compare W4 with the smallest colocated chunk whose long prompt ends no later than split.

    On two cores, a step of 32 rows takes about as long as a step of four on one core. So small
    chunks disturb a colocated stream little, and W4 misses its target there.
    """
    gap, first = "W4, p99 between tokens, ms", "First token of 1,024, ms"

    long_prompt = "W4, long prompt's first token, s"

    def first_token(name: str, contender: Contender) -> None:
        on(contender, WARM_UP.run)
        table.add(name, first, 1e3 * on(contender, lone_prompts(1024, 5).run)["ttft_p50_s"])

    def disturbed(name: str, contender: Contender) -> float:
        gap_s, long_prompt_s = on(contender, interference)
        table.add(name, gap, 1e3 * gap_s)
        table.add(name, long_prompt, long_prompt_s)
        return long_prompt_s

    for _ in range(args.runs):
        with baton(*SPLIT) as contender:
            first_token("split", contender)
            split_s = disturbed("split", contender)
        with baton(*COLOCATED, "--decode-cpus", str(max(1, len(CORES) // 2))) as contender:
            first_token("one worker", contender)
        for chunk in CHUNKS:
            with baton(*COLOCATED, "--max-batch-tokens", str(chunk)) as contender:
                on(contender, WARM_UP.run)
                if disturbed(f"chunks of {chunk}", contender) <= split_s:
                    break
    for name in (f"chunks of {chunk}" for chunk in CHUNKS):
        table.show(long_prompt, "split", name)
        if table.figure(name, long_prompt) <= table.figure("split", long_prompt):
            table.compare(gap, "split", name, most=1 / 3)
            break
        table.show(gap, "split", name)
    table.compare(first, "split", "one worker", most=1.1)


def parts(table: Table, args: argparse.Namespace) -> None:
    transfer, sending = "KV transfer, GB/s", "Ingress, tokens a second of a core"
    step = f"Host's step of {host.SEQUENCES}, ms"
    near, far = (f"context {context:,}" for context in host.CONTEXTS)
    table.add("1 ms", step, 1)
    for _ in range(args.runs):
        rates = write_bytes_per_s(torch.device("cpu"), 1024 // 16, BLOCK_BYTES)
        for name, rate in zip(("Baton", "bare NIXL"), rates, strict=True):
            table.add(name, transfer, rate / 1e9)
        steps = host.step_parts_s(list(map(host.Case, host.CONTEXTS)), skip_forward=True)
        for name, parts_s in zip((near, far), steps.values(), strict=True):
            for part, time_s in parts_s.items():
                table.add(name, step if part == host.OWN else f"{part}, ms", 1e3 * time_s)
        for name, model in ("Baton", MODEL), ("bare uvicorn", None):
            table.add(name, sending, 1 / ingress.seconds_per_token(model))
    table.compare(transfer, "Baton", "bare NIXL", least=0.8)
    for name in near, far:
        table.compare(step, name, "1 ms", most=1)
    table.compare(step, far, near, most=1.1)
    for part in "Attention planning", "Sending":
        table.show(f"{part}, ms", far, near)
    table.compare(sending, "Baton", "bare uvicorn", least=0.3)


def main() -> None:
    sections = {section.__name__: section for section in (throughput, splitting, parts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", type=Path, metavar="VENV", help="where vLLM is installed")
    parser.add_argument("--llama-cpp", type=Path, metavar="PROGRAM", help="a llama-server")
    parser.add_argument("--gguf", type=Path, metavar="FILE", help="the model, for llama.cpp")
    parser.add_argument(
        "--first-start",
        action="store_true",
        help="if vLLM has never run here, so that its second start is the one timed",
    )
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--runs", type=int, default=3, help="the table has their medians")
    args = parser.parse_args()
    if bool(args.llama_cpp) != bool(args.gguf):
        parser.error("--llama-cpp and --gguf go together")
    print("| Measure | Of | Figure | Beside | Figure | Ratio | Target | Met |\n" + "|---" * 8 + "|")
    for name in args.only:
        sections[name](Table(), args)


if __name__ == "__main__":
    main()
