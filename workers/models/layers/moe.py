"""A mixture of experts, as a feed-forward, and the interface of its router."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.backends.attention import ForwardBatch
from workers.models.layers.base import FeedForward, FeedForwardSpec
from workers.models.layers.loader import LayerLoader
from workers.models.quantization.base import BytesPerWeight, MatrixSpec
from workers.models.weights.shards import ALIGNMENT, even_shard


class ExpertRouter(ABC):
    """Chooses each token's experts. Every rank has the whole router, and chooses the same."""

    @abstractmethod
    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the chosen experts' weights and their ids, each as `[token, top_k]`."""


@dataclass(frozen=True)
class ExpertRouterSpec(ABC):
    """The sizes of a router. A subclass adds the options of one way to route."""

    num_experts: int
    top_k: int

    def __post_init__(self) -> None:
        if self.top_k > self.num_experts:
            raise ValueError(f"num_experts_per_tok is above the {self.num_experts} experts")

    @abstractmethod
    def load(self, loader: LayerLoader, module: str, hidden_size: int) -> ExpertRouter:
        """`module` is the name of the block that holds the router and the experts."""


@dataclass(frozen=True)
class MoESpec(FeedForwardSpec):
    """The sizes and options of an `MoE`."""

    hidden_size: int
    intermediate_size: int  # of each expert
    router: ExpertRouterSpec
    module: str = "mlp"
    projections: tuple[str, str, str] = "gate_proj", "up_proj", "down_proj"

    def __post_init__(self) -> None:
        if self.hidden_size % ALIGNMENT:
            raise ValueError(f"experts need a hidden_size that is a multiple of {ALIGNMENT}")

    def load(self, loader: LayerLoader, prefix: str) -> FeedForward:
        return MoE(self, loader, f"{prefix}.{self.module}")

    def weight_bytes(self, sizes: BytesPerWeight, tp_size: int) -> float:
        one_expert = 3 * self.hidden_size * self.intermediate_size
        return self.router.num_experts * one_expert * sizes.expert / tp_size


class MoE(FeedForward):
    """Sums the gated MLPs that the router chooses. Each rank has a shard of every expert."""

    def __init__(self, spec: MoESpec, loader: LayerLoader, module: str) -> None:
        self._ranks = loader.ranks
        self._router = spec.router.load(loader, module, spec.hidden_size)
        hidden, shard = spec.hidden_size, even_shard(spec.intermediate_size, loader.ranks)
        gate, up, down = spec.projections
        experts = [f"{module}.experts.{index}" for index in range(spec.router.num_experts)]
        self._experts = loader.experts(
            [MatrixSpec({f"{e}.{gate}": shard, f"{e}.{up}": shard}, hidden) for e in experts],
            [MatrixSpec({f"{e}.{down}": hidden}, shard) for e in experts],
        )

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        weights, expert_ids = self._router.route(x)
        weighted_sum = torch.bmm(weights.to(x.dtype)[:, None], self._experts(x, expert_ids))
        return self._ranks.sum(weighted_sum[:, 0])
