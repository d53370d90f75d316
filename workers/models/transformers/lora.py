"""LoRA for the linear layers of a `transformers` model."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workers.backends.lora import LoraProduct
from workers.config.errors import StartupError
from workers.models.layers.lora import LoraWeights
from workers.models.quantization.base import MatrixSpec
from workers.models.transformers.modules import linear_weight
from workers.models.transformers.tracing import TracedStructure


class AdaptedLinears:
    """Finds the layers that adapters target, and later adds the adapters to their results.

    A step's slots go by row, so a layer takes an adapter only if it is given all the step's rows,
    in order. Experts are not, nor is a layer that is applied to each head.
    """

    def __init__(
        self, model: nn.Module, structure: TracedStructure, lora: LoraWeights, dtype: torch.dtype
    ) -> None:
        self._model, self._body, self._dtype = model, structure.body, dtype
        self._rows = 0  # of the step that is running
        self._products: dict[str, LoraProduct] = {}
        body = dict(model.get_submodule(structure.body).named_modules(prefix=structure.body))
        for name in sorted(structure.replaceable_linears):
            if name not in body or "experts" in name.split(".") or not lora.targets(name):
                continue
            weight = linear_weight(body[name])
            if weight is not None and weight.dtype == dtype:
                outputs, inputs = weight.shape
                self._products[name] = lora.product(MatrixSpec({name: outputs}, inputs))

    def attach(self) -> None:
        """Call it once the back end's kernels have taken the layers' places."""
        body = self._model.get_submodule(self._body)
        body.register_forward_pre_hook(self._count_rows, with_kwargs=True)
        for name, product in self._products.items():
            self._model.get_submodule(name).register_forward_hook(partial(self._add, name, product))

    def _count_rows(self, _: nn.Module, __: object, inputs: dict[str, Any]) -> None:
        if (tokens := inputs.get("input_ids")) is not None:  # the head's call has none
            self._rows = tokens.numel()

    def _add(
        self, name: str, product: LoraProduct, _: nn.Module, inputs: tuple[Tensor], out: Tensor
    ) -> None:
        (x,) = inputs
        if math.prod(x.shape[:-1]) != self._rows:  # which the warm-up shows
            raise StartupError(f"{name} takes no adapter, since it is not applied to each token")
        product.add_to(out.view(self._rows, -1), x.reshape(self._rows, -1).to(self._dtype))
