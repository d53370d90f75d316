"""Decides whether a model can be served exactly, from its config and before it has weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from workers.backends.attention import KVStore
from workers.backends.cpu.backend import CpuBackend
from workers.core.arrays import ints
from workers.core.scheduler.batch import Batch, PageTable
from workers.models.transformers.attention import set_attention
from workers.models.transformers.errors import Unsupported
from workers.models.transformers.model import TransformersModel
from workers.models.transformers.shrinking import (
    LOW_THRESHOLDS,
    shrunken_copy,
    with_limits,
)
from workers.models.transformers.tracing import TracedStructure, check_length_independence, trace
from workers.protocol.capacity import TARGET


class Chunk(NamedTuple):
    """Some positions of one of the two sequences that are compared."""

    sequence: int
    start: int
    end: int


BLOCK_SIZE, LENGTH, SHARED_TOKENS = 4, 20, 8
# The second sequence finds its first tokens in the blocks of the first.
BLOCK_TABLES = np.array([[0, 1, 2, 3, 4], [0, 1, 5, 6, 7]], np.int32)
STEPS = (
    [Chunk(0, 0, 10)],
    [Chunk(1, SHARED_TOKENS, 18), Chunk(0, 10, 19)],
    [Chunk(0, 19, 20), Chunk(1, 18, 19)],
    [Chunk(1, 19, 20)],
)
TOLERANCE = 2e-3  # of a typical value
# Rounding can send a token to another expert, but a fault shows with any tokens.
ATTEMPTS = 3


@torch.inference_mode()
def checked_structure(config: PreTrainedConfig, context: int) -> TracedStructure:
    """Return the model's structure, or raise `Unsupported`.

    The structure comes from a copy with the real windows and soft caps. Short sequences would
    never reach those, so the comparison runs on a second copy in which they are lowered.
    """
    model = shrunken_copy(config)
    structure = trace(model, context)
    lowered_config = with_limits(config, LOW_THRESHOLDS)
    if lowered_config.to_dict() == config.to_dict():
        lowered_model, lowered_structure = model, structure
    else:
        lowered_model = shrunken_copy(lowered_config)
        lowered_structure = trace(lowered_model, context)
    for real, short in zip(structure.shape.windows, lowered_structure.shape.windows, strict=True):
        if real and not (short and short <= LENGTH // 2):
            raise Unsupported(f"no known setting shortens its window of {real} for the self-check")
    if not any(_agrees(lowered_model, lowered_structure, seed) for seed in range(ATTEMPTS)):
        raise Unsupported("over the paged cache, its results differ from those of an ordinary pass")
    check_length_independence(model, structure, context)
    return structure


def _agrees(model: PreTrainedModel, structure: TracedStructure, seed: int) -> bool:
    """Compare packed steps over the paged cache with an ordinary pass over each sequence."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(structure.vocab_size, (2, LENGTH), generator=generator)
    tokens[1, :SHARED_TOKENS] = tokens[0, :SHARED_TOKENS]
    modules = [model.get_submodule(name) for name in structure.attention_modules]
    set_attention(model, "eager")
    expected = [_ordinary_pass(model, modules, sequence) for sequence in tokens]

    paged = TransformersModel(model, structure, torch.float32)
    pools, blocks = structure.shape.pools(TARGET), int(BLOCK_TABLES.max()) + 1
    store = KVStore(pools, dict.fromkeys(pools, blocks), BLOCK_SIZE, torch.empty(0))
    backend = CpuBackend(torch.float32, torch.get_num_threads())
    execute = backend.eager_executor(paged.forward, structure.shape, store)
    for chunks in STEPS:
        comparison = _Comparison([_rows(own, chunks) for own in zip(*expected, strict=True)])
        with _replacing_outputs(modules, comparison.check_next):
            hidden = execute(_batch(chunks, store), _rows(tuple(tokens), chunks))
        comparison.check_next(paged.logits(hidden))
        if not comparison.agrees:
            return False
    return True


class _Comparison:
    """Checks the outputs of one step in turn: each attention module's, and then the logits."""

    def __init__(self, expected: list[Tensor]) -> None:
        self.agrees = True
        self._expected = iter(expected)

    def check_next(self, actual: Tensor) -> Tensor:
        """Return the expected value to go on with, or a deep model would magnify rounding."""
        expected = next(self._expected)
        tolerance = TOLERANCE * expected.abs().median().item()
        self.agrees &= torch.allclose(actual, expected, rtol=TOLERANCE, atol=tolerance)
        return expected


def _ordinary_pass(model: PreTrainedModel, modules: list[nn.Module], ids: Tensor) -> list[Tensor]:
    """Return the output of each call of these modules, and then the logits."""
    outputs = []

    def keep(output: Tensor) -> Tensor:
        outputs.append(output.clone())
        return output

    with _replacing_outputs(modules, keep):
        logits = model(input_ids=ids[None]).logits[0]
    return [*outputs, logits]


@contextmanager
def _replacing_outputs(
    modules: list[nn.Module], replace: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """Pass the `[token, hidden]` output of each of these attention modules through `replace`."""

    def hook(module: nn.Module, inputs: Any, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        hidden, *others = outputs
        return replace(hidden[0])[None], *others

    handles = [module.register_forward_hook(hook) for module in modules]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _rows(sequences: tuple[Tensor, ...], chunks: list[Chunk]) -> Tensor:
    return torch.cat([sequences[chunk.sequence][chunk.start : chunk.end] for chunk in chunks])


def _batch(chunks: list[Chunk], store: KVStore) -> Batch:
    sequences, starts, ends = (ints(*column) for column in zip(*chunks, strict=True))
    table = PageTable(BLOCK_TABLES.ravel(), sequences * BLOCK_TABLES.shape[1])
    return Batch(BLOCK_SIZE, starts, ends, dict.fromkeys(store.pools, table))
