"""Times the host's part of a decode step, on a real engine whose model is next to nothing."""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

from transformers import LlamaConfig

from benchmarks.device.engine import GREEDY, Driver
from workers.backends.cpu.native.attention import NativeAttention
from workers.backends.cpu.native.backend import NativeBackend
from workers.config.settings import WorkerConfig
from workers.models.families.decoder import Decoder
from workers.protocol.mailbox import Mailbox
from workers.protocol.requests import SamplingParams
from workers.runner.penalties import Penalties
from workers.runner.sampler import Sampler

SEQUENCES, STEPS = 256, 96
CONTEXTS = 1000, 32_000
PENALTIES = SamplingParams(repetition_penalty=1.1, frequency_penalty=0.1, presence_penalty=0.1)
OWN = "Scheduling, inputs and results"
# All that is not timed here is counted as OWN.
PARTS = [
    ("Attention planning", NativeAttention, "plan"),
    ("Sending", Mailbox, "send"),
    ("The device", Decoder, "forward"),
    ("The device", Decoder, "logits"),
    ("The device", NativeBackend, "argmax"),
    ("The sampler's arithmetic", Sampler, "choose"),
    ("The sampler's arithmetic", Penalties, "update"),
]


def step_parts_s(
    context: int, sequences: int = SEQUENCES, steps: int = STEPS, sampling: SamplingParams = GREEDY
) -> dict[str, float]:
    """The processor time of the engine's thread in the mean step. Prompts share most KV."""
    spent_ns, history = Counter[str](), []
    with tempfile.TemporaryDirectory() as folder, _timing(spent_ns):
        shape: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 256}
        shape |= {"num_hidden_layers": 1, "num_attention_heads": 1}
        LlamaConfig(**shape, max_position_embeddings=2 * context).save_pretrained(folder)
        room = context + sequences * (steps + 128)
        settings = {"device": "cpu", "random_weights": True, "kv_cache_tokens": room}
        settings["max_num_seqs"] = sequences
        settings["dtype"] = "float32"  # which is never replayed, so `forward` can be timed
        driver = Driver(WorkerConfig.model_validate(settings | {"model": folder}))
        with driver.decoding(sequences, context, sampling, alike=True):
            for _ in range(steps):
                spent_ns.clear()
                start_ns = time.thread_time_ns()
                driver.step_s(1)
                history.append(
                    {OWN: time.thread_time_ns() - start_ns - spent_ns.total(), **spent_ns}
                )
        driver.close()
    return {part: statistics.mean(step[part] for step in history) / 1e9 for part in history[0]}


@contextlib.contextmanager
def _timing(spent_ns: Counter[str]) -> Iterator[None]:
    def timed(part: str, method: Any) -> Any:
        def call(*arguments: Any) -> Any:
            start_ns = time.thread_time_ns()
            result = method(*arguments)
            spent_ns[part] += time.thread_time_ns() - start_ns
            return result

        return call

    with contextlib.ExitStack() as patches:
        for part, owner, name in PARTS:
            patches.enter_context(mock.patch.object(owner, name, timed(part, getattr(owner, name))))
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=CONTEXTS)
    parser.add_argument("--sequences", type=int, default=SEQUENCES)
    parser.add_argument("--penalties", action="store_true", help="on every sequence")
    args = parser.parse_args()
    sampling = PENALTIES if args.penalties else GREEDY
    print("| Context | Part | Milliseconds |\n|---|---|---|")
    for context in args.contexts:
        for part, time_s in step_parts_s(context, args.sequences, sampling=sampling).items():
            print(f"| {context:,} | {part} | {time_s * 1e3:.3f} |", flush=True)


if __name__ == "__main__":
    main()
