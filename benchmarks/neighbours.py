"""Sends each request that could harm the others beside plain streams, and times their pauses."""

import argparse
import asyncio
import contextlib
import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil

from benchmarks.server import Server, serving
from benchmarks.workloads import MODEL
from workers.models.loading.files import locate

MAX_PAUSE_S = 1.0
PLAIN_STREAMS = 4
PLAIN = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "stream": True, "temperature": 0}
AFTERMATH_S = 3  # in which work that outlives its request would show
MEMORY_POLL_S = 0.2
# A step on two cores is then short, so that a pause is not just the forward pass of a large batch.
THIN_MODEL = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


class Harm(NamedTuple):
    body: dict[str, Any]
    clients: int = 1
    patience_s: float = 600  # after which each client leaves
    repeats: bool = False  # until then


class Outcome(NamedTuple):
    answers: Counter[str]
    seconds: float
    longest_pause_s: float
    ingress_growth_bytes: int
    lost_workers: int


def harms() -> dict[str, Harm]:
    ambiguous = "root ::= s\ns ::= s s | [a-z]"
    fields = {f"field_{n}": {"type": "string", "maxLength": 20 + n % 50} for n in range(2500)}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    many = {"prompt": "Once", "n": 128, "ignore_eos": True}
    long_prompts = [list(range(start, start + 7000)) for start in range(100, 104)]
    return {
        "Nothing": Harm({}, clients=0),
        "An ambiguous grammar, n = 128": Harm(
            {"prompt": "Once", "n": 128, "max_tokens": 300, "guided_grammar": ambiguous}
            | {"logit_bias": {2: -100}}  # or the choices would end before the masks grow costly
        ),
        "1,024 prompts with a large schema, left after 5 s": Harm(
            {"prompt": ["Once"] * 1024, "max_tokens": 200, "guided_json": schema}, patience_s=5
        ),
        "n = 128, 4,000 tokens, 20 logprobs": Harm(many | {"max_tokens": 4000, "logprobs": 20}),
        "n = 128, 200 tokens, 20 logprobs": Harm(many | {"max_tokens": 200, "logprobs": 20}),
        "4 prompts of 7,000, n = 128, with token ids": Harm(
            many | {"prompt": long_prompts, "max_tokens": 1, "return_token_ids": True}
        ),
        "32 clients with a low priority, for 10 s": Harm(
            {"prompt": "Once", "max_tokens": 16, "priority": -1000}, 32, 10, repeats=True
        ),
    }


class PlainStreams:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._heard_s = [time.monotonic()] * PLAIN_STREAMS
        self._longest_s = 0.0

    @property
    def longest_pause_s(self) -> float:
        """The wait for a first token counts, and so does a pause that has not ended."""
        return max(self._longest_s, time.monotonic() - min(self._heard_s))

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._stream(number)) for number in range(PLAIN_STREAMS)]
            yield
            for task in tasks:
                task.cancel()

    async def _stream(self, number: int) -> None:
        while True:
            async with self._session.post("/v1/completions", json=PLAIN) as response:
                response.raise_for_status()
                async for data in response.content.iter_any():
                    if b'{"error"' in data:
                        raise RuntimeError(f"a plain stream failed: {data!r}")
                    now_s = time.monotonic()
                    self._longest_s = max(self._longest_s, now_s - self._heard_s[number])
                    self._heard_s[number] = now_s


async def send(session: aiohttp.ClientSession, harm: Harm, answers: Counter[str]) -> None:
    try:
        async with asyncio.timeout(harm.patience_s):
            while True:
                async with session.post("/v1/completions", json=harm.body) as response:
                    async for _ in response.content.iter_any():
                        pass
                answers[str(response.status)] += 1
                if not harm.repeats:
                    return
    except TimeoutError:
        answers["left"] += 1


async def worker_pids(session: aiohttp.ClientSession) -> set[int]:
    async with session.get("/status") as response:
        return {worker["pid"] for worker in (await response.json())["workers"]}


async def measure(server: Server, harm: Harm) -> Outcome:
    ingress, answers = _listener(server), Counter[str]()
    sizes = [ingress.memory_info().rss]
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as session:
        workers, streams = await worker_pids(session), PlainStreams(session)
        async with streams.running():
            await asyncio.sleep(1)
            start_s = time.monotonic()
            sending = asyncio.gather(*(send(session, harm, answers) for _ in range(harm.clients)))
            while not sending.done():
                sizes.append(ingress.memory_info().rss)
                await asyncio.wait([sending], timeout=MEMORY_POLL_S)
            await sending
            seconds = time.monotonic() - start_s
            await asyncio.sleep(AFTERMATH_S)
            pause_s = streams.longest_pause_s
        lost = len(workers - await worker_pids(session))
    return Outcome(answers, seconds, pause_s, max(sizes) - sizes[0], lost)


def _listener(server: Server) -> psutil.Process:
    return next(
        process
        for process in server.processes()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == server.port
    )


def save_thin_model(folder: Path) -> None:
    """It has the real tokenizer, since the cost of a mask or of logprobs is in the vocabulary."""
    for path in locate(MODEL, weights=False).glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | THIN_MODEL))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows that contain it")
    only, is_harmed = parser.parse_args().only, False
    with tempfile.TemporaryDirectory() as folder:
        save_thin_model(Path(folder))
        with serving(folder, "--random-weights", stdout=sys.stderr) as server:
            print("| Beside the streams | Answers | Seconds | Longest pause, s |", end="")
            print(" Ingress grew, MiB | Workers lost |\n|" + "---|" * 6)
            for name in [name for name in harms() if only in name]:
                got = asyncio.run(measure(server, harms()[name]))
                answers = ", ".join(f"{n} x {answer}" for answer, n in got.answers.items())
                print(
                    f"| {name} | {answers} | {got.seconds:.1f} | {got.longest_pause_s:.2f} |"
                    f" {got.ingress_growth_bytes >> 20} | {got.lost_workers} |",
                    flush=True,
                )
                is_harmed |= got.longest_pause_s >= MAX_PAUSE_S or got.lost_workers > 0
    if is_harmed:
        sys.exit(f"A stream paused for {MAX_PAUSE_S:g} s or more, or a worker was lost")


if __name__ == "__main__":
    main()
