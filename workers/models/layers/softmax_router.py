"""The expert routing of Mixtral and Qwen3."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workers.models.layers.loader import LayerLoader
from workers.models.layers.moe import ExpertRouter, ExpertRouterSpec


@dataclass(frozen=True)
class SoftmaxRouterSpec(ExpertRouterSpec):
    """The sizes and options of a `SoftmaxRouter`."""

    renormalize: bool  # scale the chosen experts' weights so that they add up to one

    def load(self, loader: LayerLoader, module: str, hidden_size: int) -> ExpertRouter:
        return SoftmaxRouter(self, loader, module, hidden_size)


class SoftmaxRouter(ExpertRouter):
    """Takes the top k of a softmax over all the experts."""

    def __init__(
        self, spec: SoftmaxRouterSpec, loader: LayerLoader, module: str, hidden_size: int
    ) -> None:
        self._spec = spec
        self._gate = loader.linear({f"{module}.gate": spec.num_experts}, hidden_size, bias=False)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weights, expert_ids = self._gate(x).softmax(-1, dtype=torch.float32).topk(self._spec.top_k)
        if self._spec.renormalize:
            weights /= weights.sum(-1, keepdim=True)
        return weights, expert_ids
