"""The least time that steps could take on a device, from the bytes and arithmetic they need."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.device.shapes import Shape


class Limits(NamedTuple):
    """What a device was measured to do at best."""

    bytes_per_s: float  # read or written
    flops_per_s: float
    fp8_flops_per_s: float | None = None


class StepLoad(NamedTuple):
    """What the target model ran in one step."""

    sequences: int
    tokens: int
    context_tokens: int  # summed over the sequences, up to their last rows
    attention_pairs: int  # of a query and a key that it sees
    sampled_rows: int
    drafts: int = 0
    draft_depth: int = 0  # of the longest chain


class Bound(NamedTuple):
    """The least time that some steps could take, and what limits them."""

    least_s: float
    limit: str  # the one that bounds every step, or the roofline if they differ


@dataclass(frozen=True)
class Roofline:
    """A lower bound on step time. It leaves out activations, sampling and the writing of KV."""

    shape: Shape
    limits: Limits
    weight_size: int = 2  # the bytes of an element of a matrix that is not in FP8
    kv_size: int = 2

    def bound(self, steps: Iterable[StepLoad]) -> Bound:
        """Each step takes the longer of its reading and its arithmetic."""
        matrix_rate = "FP8 matrix rate" if self.shape.is_fp8 else "matrix rate"
        bounds = [
            max(
                Bound(self.bytes_read(step) / self.limits.bytes_per_s, "bandwidth"),
                Bound(self._arithmetic_s(step), matrix_rate),
            )
            for step in steps
        ]
        limits = {bound.limit for bound in bounds}
        least_s = sum(bound.least_s for bound in bounds)
        return Bound(least_s, limits.pop() if len(limits) == 1 else "roofline")

    def bytes_read(self, step: StepLoad) -> float:
        shape = self.shape
        layer = shape.shared_layer_weights + self._experts_used(step.tokens) * shape.mlp_weights
        layer_bytes = layer * (1 if shape.is_fp8 else self.weight_size)
        layer_kv_bytes = step.context_tokens * shape.kv_width * self.kv_size
        total = shape.layers * (layer_bytes + layer_kv_bytes)
        if step.sampled_rows:
            total += shape.head_weights * self.weight_size
        if step.drafts:
            draft_pass_bytes = shape.eagle_pass_weights * self.weight_size + layer_kv_bytes
            total += step.draft_depth * draft_pass_bytes
            total += shape.eagle_fusion_weights * self.weight_size
        return total

    def layer_flops(self, step: StepLoad) -> int:
        """Count the arithmetic of the layers' matrices, which are the only ones in FP8."""
        shape = self.shape
        active = shape.shared_layer_weights + shape.experts_per_token * shape.mlp_weights
        return 2 * step.tokens * shape.layers * active

    def other_flops(self, step: StepLoad) -> int:
        """Count the arithmetic of attention, the head and the drafts."""
        shape = self.shape
        attention = 4 * step.attention_pairs * shape.layers * shape.heads * shape.head_dim
        head = 2 * step.sampled_rows * shape.head_weights
        return attention + head + 2 * step.drafts * shape.eagle_pass_weights

    def _arithmetic_s(self, step: StepLoad) -> float:
        limits = self.limits
        layer_rate = limits.fp8_flops_per_s if self.shape.is_fp8 else limits.flops_per_s
        assert layer_rate
        return self.layer_flops(step) / layer_rate + self.other_flops(step) / limits.flops_per_s

    def _experts_used(self, tokens: int) -> float:
        """Return how many of a layer's experts these tokens use on average, under even routing."""
        experts, top_k = self.shape.experts, self.shape.experts_per_token
        return experts * (1 - (1 - top_k / experts) ** tokens) if experts else 0
