"""Kills or freezes a random worker again and again under load: python -m tests.soak

Every stream is compared with an undisturbed one, and one client in ten disconnects.
"""

import argparse
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.server import serving
from tests.support.api import Api, wait_until
from tests.support.models import TinyModels, prompt_of
from tests.support.streams import Stream

FLAGS = "--device", "cpu", "--dtype", "float32", "--decode", "2", "--kv-cache-tokens", "4096"
WORKERS = 3
MAX_GROWTH = 1.1
MAX_PAUSE_S = {"SIGKILL": 3, "SIGSTOP": 15}


class Soak:
    def __init__(self, server, api, args):
        self._server, self._api, self._args = server, api, args
        self._rng = random.Random(args.seed)
        self._over = threading.Event()
        self._cases = [self._case(number) for number in range(args.cases)]
        self.streams, self.disconnects, self.faults, self.memory = [], [], [], []

    def run(self):
        with ThreadPoolExecutor(self._args.clients) as pool:
            clients = [pool.submit(self._client, number) for number in range(self._args.clients)]
            try:
                start_s = time.monotonic()
                for number in range(int(self._args.minutes * 60 / self._args.every)):
                    self._over.wait(start_s + (number + 1) * self._args.every - time.monotonic())
                    self._inject_fault()
                self._over.wait(20)
            finally:
                self._over.set()
        for client in clients:
            client.result()
        wait_until(lambda: len(self._api.workers()) == WORKERS)
        self._api.wait_until_clean()

    def _case(self, number):
        rng = self._rng
        prompt = prompt_of(rng.choice([0, 96])) + prompt_of(rng.randint(1, 300), number)
        arguments = {
            "prompt": prompt,
            "max_tokens": rng.randint(20, self._args.max_tokens),
            "seed": number,
        }
        return arguments, Stream(self._api, **arguments).read()

    def _client(self, number):
        rng = random.Random(f"{self._args.seed} {number}")
        while not self._over.is_set():
            arguments, calm = rng.choice(self._cases)
            stream = Stream(self._api, **arguments, cache_salt=str(rng.randrange(4)))
            if rng.random() < 0.1:
                if rng.random() < 0.7:
                    stream.read(rng.randint(1, 10))
                stream.close()
                self.disconnects.append(number)
            else:
                try:
                    stream.read().assert_identical(calm)
                except BaseException:
                    self._over.set()
                    raise
                self.streams.append(stream.longest_pause)

    def _inject_fault(self):
        workers = wait_until(lambda: len(found := self._api.workers()) == WORKERS and found)
        processes = psutil.Process(self._server.process.pid).children(recursive=True)
        sizes = {
            p.name(): p.memory_full_info().pss >> 20
            for p in processes
            if "ingress" in " ".join(p.cmdline())
        }
        self.memory.append(
            (sum(sizes.values()), sum(p.memory_full_info().pss >> 20 for p in processes))
        )
        victim = self._rng.choice(workers)
        number = [signal.SIGKILL, signal.SIGSTOP][len(self.faults) % 2]
        self.faults.append((time.monotonic(), f"{number.name} of a {victim['role']} worker"))
        os.kill(victim["pid"], number)
        print(
            self.faults[-1][1],
            f"after {len(self.streams)} streams; MiB:",
            *self.memory[-1],
            flush=True,
        )

    def report(self):
        print(
            f"{len(self.streams)} streams unchanged, {len(self.disconnects)} disconnects, no leak"
        )
        pauses = defaultdict(list)
        for struck_s, fault in self.faults:
            after = [p for p, end_s in self.streams if 0 < end_s - struck_s < self._args.every]
            pauses[fault].append(max(after, default=0))
        for fault, longest in sorted(pauses.items()):
            print(f"{fault}, {len(longest)} times: the longest pause was {max(longest):.1f} s")
        quarter = max(1, len(self.memory) // 4)
        for name, sizes in zip(
            ["The ingress", "All processes"], zip(*self.memory, strict=True), strict=True
        ):
            first, last = statistics.median(sizes[:quarter]), statistics.median(sizes[-quarter:])
            print(f"{name}: {first:.0f} MiB in the first quarter, {last:.0f} MiB in the last")
            assert last <= MAX_GROWTH * first
        assert all(max(pauses[fault]) < MAX_PAUSE_S[fault.split()[0]] for fault in pauses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--every", type=float, default=30, help="seconds between faults")
    parser.add_argument("--model", help="by default a tiny GPT-Neo with two windows")
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--cases", type=int, default=40, help="distinct requests")
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or TinyModels(Path(folder))("neo-long")
        with serving(model, *FLAGS, stdout=sys.stderr) as server:
            soak = Soak(server, Api(server.port, model), args)
            soak.run()
    soak.report()


if __name__ == "__main__":
    main()
