"""Times the host's part of a decode step, on a real engine whose model is next to nothing."""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import LlamaConfig

from benchmarks.device.engine import GREEDY, Driver
from workers.backends.cpu.native.attention import NativeAttention
from workers.backends.cpu.native.backend import NativeBackend
from workers.config.settings import WorkerConfig
from workers.models.families.decoder import Decoder
from workers.protocol.mailbox import Mailbox
from workers.protocol.requests import SamplingParams
from workers.runner.fused_sampler import FusedSampler
from workers.runner.logits import LogitsProcessor
from workers.runner.penalties import Penalties

SEQUENCES, ROUNDS, HIDDEN_SIZE = 256, 15, 32
STEPS = 16  # in a round, so that each sequence fills one block
BEAM_WIDTH = 4
CONTEXTS, MIN_CONTEXT = (1000, 32_000), 512
PENALTIES = SamplingParams(repetition_penalty=1.1, frequency_penalty=0.1, presence_penalty=0.1)
OWN = "Scheduling, inputs and results"
HOST_PARTS = OWN, "Attention planning", "Sending"
# All that is not timed here is counted as OWN.
PARTS = [
    ("Attention planning", NativeAttention, "plan"),
    ("Sending", Mailbox, "send"),
    ("The device", Decoder, "forward"),
    ("The device", Decoder, "logits"),
    ("The device", NativeBackend, "argmax"),
    ("The sampler's arithmetic", FusedSampler, "choose"),
    ("The sampler's arithmetic", Penalties, "update"),
    ("The sampler's arithmetic", LogitsProcessor, "top_k"),
    ("The device", NativeBackend, "copy_blocks"),
]


class Case(NamedTuple):
    """One load to time."""

    context: int
    has_penalties: bool = False
    beam_width: int = 1


def step_parts_s(
    cases: list[Case], sequences: int = SEQUENCES, rounds: int = ROUNDS, skip_forward: bool = False
) -> dict[Case, dict[str, float]]:
    """The processor time of the engine's thread in a step, by part, in each case's median round.

    The cases take turns, so that a change in the machine's speed falls on them all.
    """
    spent_ns = Counter[str]()
    history: dict[Case, list[dict[str, int]]] = {case: [] for case in cases}
    with contextlib.ExitStack() as stack:
        if skip_forward:
            stack.enter_context(mock.patch.object(Decoder, "forward", _no_forward))
        stack.enter_context(_timing(spent_ns))
        drivers = {c: stack.enter_context(_decoding(c, sequences, rounds * STEPS)) for c in cases}
        for _ in range(rounds):
            for case, driver in drivers.items():
                spent_ns.clear()
                start_ns = time.thread_time_ns()
                driver.step_s(STEPS)
                own_ns = time.thread_time_ns() - start_ns - spent_ns.total()
                history[case].append({OWN: own_ns, **spent_ns})
    return {
        case: {part: statistics.median(r[part] for r in own) / STEPS / 1e9 for part in own[0]}
        for case, own in history.items()
    }


@contextlib.contextmanager
def _decoding(case: Case, sequences: int, steps: int) -> Iterator[Driver]:
    """An engine whose sequences can decode for that many steps. Their prompts share most KV."""
    shape: dict[str, Any] = {"hidden_size": HIDDEN_SIZE, "intermediate_size": 32, "vocab_size": 256}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(**shape, max_position_embeddings=2 * case.context).save_pretrained(folder)
        settings = {
            "model": folder,
            "device": "cpu",
            "dtype": "float32",  # which is never replayed, so `forward` can be timed
            "random_weights": True,
            # A request is refused unless its longest answer, as long as its prompt, would fit.
            "kv_cache_tokens": (1 + case.beam_width) * case.context + sequences * (steps + 128),
            "max_num_seqs": sequences,
        }
        config = WorkerConfig.model_validate(settings)
        with contextlib.closing(Driver(config)) as driver:
            sampling = PENALTIES if case.has_penalties else GREEDY
            with driver.decoding(sequences, case.context, sampling, True, case.beam_width):
                yield driver


def _no_forward(_: Decoder, tokens: torch.Tensor, *__: object) -> torch.Tensor:
    return torch.randn(len(tokens), HIDDEN_SIZE)  # or all beams would tie


@contextlib.contextmanager
def _timing(spent_ns: Counter[str]) -> Iterator[None]:
    def timed(part: str, method: Any) -> Any:
        def call(*arguments: Any) -> Any:
            start_ns, counted_ns = time.thread_time_ns(), spent_ns.total()
            result = method(*arguments)
            inner_ns = spent_ns.total() - counted_ns  # of the parts that this one calls
            spent_ns[part] += time.thread_time_ns() - start_ns - inner_ns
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
    parser.add_argument("--penalties", action="store_true", help="also with them on every sequence")
    parser.add_argument("--beams", action="store_true", help=f"also in searches of {BEAM_WIDTH}")
    parser.add_argument(
        "--skip-forward",
        action="store_true",
        help="as with a GPU, whose forward pass does not empty the processor's caches",
    )
    args = parser.parse_args()
    if args.beams and args.sequences % BEAM_WIDTH:
        parser.error(f"with --beams, --sequences must be a multiple of {BEAM_WIDTH}")
    if min(args.contexts) < MIN_CONTEXT:
        parser.error(f"a context must be at least {MIN_CONTEXT}, or its answer would end too soon")
    cases = [Case(context) for context in args.contexts]
    if args.penalties:
        cases += [Case(context, has_penalties=True) for context in args.contexts]
    if args.beams:
        cases += [Case(context, beam_width=BEAM_WIDTH) for context in args.contexts]
    print("| Context | Penalties | Beams | Part | Milliseconds |\n|---|---|---|---|---|")
    for case, parts in step_parts_s(cases, args.sequences, ROUNDS, args.skip_forward).items():
        load = f"{case.context:,} | {'yes' if case.has_penalties else 'no'} | {case.beam_width}"
        host_s = sum(parts[part] for part in HOST_PARTS)
        for part, time_s in (*parts.items(), ("The host in all", host_s)):
            print(f"| {load} | {part} | {time_s * 1e3:.3f} |")


if __name__ == "__main__":
    main()
