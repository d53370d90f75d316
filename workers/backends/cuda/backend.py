"""CUDA without FlashInfer: the host runs ahead, and waits once in each step.

Triton is imported only when it is needed, since PyTorch's CPU build comes without it.
"""

import weakref
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvtransfer.layout import PoolId
from workers.backends import delta_rule_check, experts, fp8, fused_fp8, packed
from workers.backends.attention import AttentionShape
from workers.backends.base import Backend
from workers.backends.cuda.graphs import SHORT_CHUNK_ROWS, graph_sizes
from workers.backends.experts import Epilogues, Experts, GroupedLinear, dense_experts
from workers.backends.products import Linear
from workers.backends.sampling import FusedSample
from workers.backends.self_check import kernel_problem
from workers.backends.states import StateSlots
from workers.backends.torch.delta_rule import DeltaInputs, DeltaRule
from workers.core.cache.table_storage import BlockCopies

FLASHINFER_HEAD_DIMS = (64, 128, 256)
LARGE_GPU_BYTES = 70 << 30
LARGE_GPU_SEQUENCES = 1024
MAX_COPY_BYTES = 64 << 20  # of blocks in one gather, which borrows the room of the activations
# The Triton delta rule takes tokens one at a time. More than these go to PyTorch's matrix products.
MAX_STEPPED_TOKENS = 128
USUAL_DELTA_MATRICES = 128, 2, 128


class CudaBackend(Backend):
    """A CUDA device, with asynchronous copies and the products that its generation has."""

    steps_in_flight = 2
    batch_tokens = 4096
    memory_bound_tokens = 256

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._copy_stream = torch.cuda.Stream(device)
        if torch.cuda.mem_get_info(device)[1] >= LARGE_GPU_BYTES:
            self.max_num_seqs = LARGE_GPU_SEQUENCES
        capability = torch.cuda.get_device_capability(device)
        # Elsewhere, `grouped_mm` fetches its offsets to the host and loops over the groups.
        self._groups_on_device = dtype == torch.bfloat16 and capability[0] in (9, 10)
        is_16_bit = dtype != torch.float32
        self._groups_in_triton = is_16_bit and capability >= (8, 0) and not self._groups_on_device
        self.has_fp8_linear = is_16_bit and capability >= (8, 9)
        self.has_fp8_experts = dtype == torch.bfloat16 and capability[0] == 9
        self._unpacks_in_triton = is_16_bit and capability >= (8, 0)
        self._packed_problems: dict[packed.PackedFormat, str | None] = {}
        self._steps_states_in_triton = is_16_bit
        self._delta_rule_problems: dict[tuple[int, ...], str | None] = {}

    @property
    def kernels(self) -> str:
        return "PyTorch"

    def triton_problems(self) -> list[str]:
        """What is wrong with the layers' Triton kernels that this device would use."""
        problems = [self._fp8_problem, *self._fused_fp8_problems, self._experts_problem]
        problems += map(self._packed_problem, filter(self._can_unpack, packed.PUBLISHED_FORMATS))
        if self._steps_states_in_triton:
            problems.append(self._delta_rule_problem(USUAL_DELTA_MATRICES))
        return list(filter(None, problems))

    @cached_property
    def _fp8_problem(self) -> str | None:
        def count() -> int:
            return fp8.count_wrong_quantized_rows(_triton_quantize(), self.device, self.dtype)

        return kernel_problem("the FP8 quantizer", count) if self.has_fp8_linear else None

    @cached_property
    def _fused_fp8_problems(self) -> list[str | None]:
        def count_norm() -> int:
            kernel, _ = _triton_fused_fp8()
            return fused_fp8.count_wrong_norm_rows(kernel, self.device, self.dtype)

        def count_act() -> int:
            _, kernel = _triton_fused_fp8()
            return fused_fp8.count_wrong_act_rows(kernel, self.device, self.dtype)

        if not self.has_fp8_linear:
            return []
        return [
            kernel_problem("the FP8 norm", count_norm),
            kernel_problem("the FP8 activation", count_act),
        ]

    @cached_property
    def _experts_problem(self) -> str | None:
        def count() -> int:
            return experts.count_wrong_products(_triton_grouped_linear, self.device, self.dtype)

        return kernel_problem("the experts' product", count) if self._groups_in_triton else None

    def _can_unpack(self, format: packed.PackedFormat) -> bool:
        has_units = self.has_fp8_linear or not format.quantizes_inputs
        return self._unpacks_in_triton and has_units and format.group_size in packed.GROUP_SIZES

    def _packed_problem(self, format: packed.PackedFormat) -> str | None:
        """The check also compiles every variant of the kernel that a step could launch."""

        def count() -> int:
            return packed.count_wrong_rows(_triton_packed(), format, self.device, self.dtype)

        if format not in self._packed_problems:
            self._packed_problems[format] = kernel_problem(f"the product of {format}", count)
        return self._packed_problems[format]

    def packed_product(self, format: packed.PackedFormat) -> packed.PackedProduct | None:
        is_usable = self._can_unpack(format) and not self._packed_problem(format)
        return _triton_packed() if is_usable else None

    @property
    def fp8_quantize(self) -> fp8.Quantize:
        is_fused = self.has_fp8_linear and not self._fp8_problem
        return _triton_quantize() if is_fused else fp8.quantize

    def fp8_linear(self, weight: fp8.Fp8Weight, bias: Tensor | None) -> Linear:
        if any(self._fused_fp8_problems):
            return super().fp8_linear(weight, bias)
        return fused_fp8.FusedFp8Linear(weight, bias, self.fp8_quantize, *_triton_fused_fp8())

    @property
    def _uses_triton_experts(self) -> bool:
        return self._groups_in_triton and not self._experts_problem

    def grouped_linear(self, weight: Tensor) -> GroupedLinear:
        if self._uses_triton_experts:
            return _triton_grouped_linear(weight)
        return super().grouped_linear(weight)

    def _delta_rule_problem(self, shape: tuple[int, ...]) -> str | None:
        def count() -> int:
            return delta_rule_check.count_wrong_rows(_triton_delta_rule(), shape, self.upload)

        if shape not in self._delta_rule_problems:
            self._delta_rule_problems[shape] = kernel_problem("the delta rule", count)
        return self._delta_rule_problems[shape]

    def delta_rule(self, slots: StateSlots, inputs: DeltaInputs, lengths: Tensor | None) -> Tensor:
        """The kernel is checked on first use, which is in the warm-up and before any capture."""
        suits_triton = self._steps_states_in_triton and inputs.v.size(1) <= MAX_STEPPED_TOKENS
        if suits_triton and not self._delta_rule_problem(tuple(slots.blocks.shape[2:])):
            return _triton_delta_rule()(slots, inputs, lengths)
        return super().delta_rule(slots, inputs, lengths)

    def takes_trees(self, shape: AttentionShape) -> bool:
        # FlashInfer's latent attention has no masks.
        return super().takes_trees(shape) and not shape.latent_dim

    def fused_sample(self) -> FusedSample:
        from workers.backends.cuda.triton_sampler import triton_sample

        return triton_sample

    def experts(self, gate_up: Tensor, down: Tensor, epilogues: Epilogues) -> Experts:
        grouped = super().experts(gate_up, down, epilogues)
        if self._groups_on_device or self._uses_triton_experts:
            return grouped
        dense = dense_experts(gate_up, down, epilogues)
        # So only a step that is too large for any graph waits for the device.
        most_rows = max(graph_sizes(self.max_num_seqs)[-1], SHORT_CHUNK_ROWS[-1])
        return lambda x, expert_ids: (dense if len(x) <= most_rows else grouped)(x, expert_ids)

    def upload(self, array: NDArray[Any]) -> Tensor:
        # PyTorch reuses pinned memory only after the copy from it has run.
        return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        done = torch.cuda.Event()
        done.record()

        def wait() -> list[Tensor]:
            done.synchronize()
            return copies

        return wait

    def lock_pages(self, array: NDArray[np.uint8]) -> None:
        # Locked in place, since PyTorch rounds its own pinned memory up to a power of two.
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(array.ctypes.data, array.nbytes, 0))
        # The array lives as long as any view of it, or of a tensor that was made from it.
        weakref.finalize(array, runtime.cudaHostUnregister, array.ctypes.data).atexit = False

    def copy_blocks(self, pools: Mapping[PoolId, Tensor], copies: BlockCopies) -> None:
        # Beams copy many blocks in each step, and the device would wait for a launch for each.
        for id, pairs in copies.items():
            pool = pools[id]
            at_once = max(1, MAX_COPY_BYTES // pool[0].nbytes)
            for sources, destinations in self.upload(pairs.copy()).split(at_once, 1):
                pool[destinations] = pool[sources]

    def copy_in_background(self, destinations: list[Tensor], sources: list[Tensor]) -> None:
        with torch.cuda.stream(self._copy_stream):
            # One call, so that the engine's thread has the interpreter to itself meanwhile.
            torch._foreach_copy_(destinations, sources, non_blocking=True)
        self._copy_stream.synchronize()


def _triton_delta_rule() -> DeltaRule:
    from workers.backends.cuda.triton_delta_rule import triton_delta_rule

    return triton_delta_rule


def _triton_quantize() -> fp8.Quantize:
    from workers.backends.cuda.triton_fp8 import triton_quantize

    return triton_quantize


def _triton_fused_fp8() -> tuple[fused_fp8.NormQuantize, fused_fp8.ActQuantize]:
    from workers.backends.cuda.triton_fused_fp8 import triton_act_quantize, triton_norm_quantize

    return triton_norm_quantize, triton_act_quantize


def _triton_packed() -> packed.PackedProduct:
    from workers.backends.cuda.triton_packed import triton_packed_product

    return triton_packed_product


def _triton_grouped_linear(weight: Tensor) -> GroupedLinear:
    from workers.backends.cuda.triton_experts import triton_grouped_linear

    return partial(triton_grouped_linear, weight.contiguous())
