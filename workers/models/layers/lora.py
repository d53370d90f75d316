"""LoRA: wraps a model's products as they load, and keeps each adapter's weights for them."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from workers.backends.base import Backend
from workers.backends.lora import LoraProduct, LoraShape
from workers.backends.products import Linear
from workers.config.errors import StartupError
from workers.models.quantization.base import MatrixSpec
from workers.models.weights.adapter import Adapter, LoraModule, StoredMatrix
from workers.models.weights.shards import Shard, as_shard

logger = logging.getLogger(__name__)


class LoraWeights:
    """One rank's shard of every adapter on the host, and the device's slots for some of them.

    A model calls `rename` if it must, `adapt` for each of its products, and then `finish`. The
    ranks divide B as they do a product's outputs, and A as they do its inputs. So an adapter's
    term joins the product's own before any sum over the ranks, and needs no collective.
    """

    def __init__(self, adapters: list[Adapter], slots: int, backend: Backend) -> None:
        self.kernel = backend.lora(slots)
        self._backend = backend
        self._adapters = adapters
        self._adapted: set[str] = set()
        # Two lists in the same order: where each slot's matrices are, and what each adapter's are.
        self.slot_tensors: list[list[Tensor]] = [[] for _ in range(slots)]
        self.host_tensors: dict[str, list[Tensor]] = {adapter.digest: [] for adapter in adapters}

    def rename(self, tensor_name: Callable[[str], str | None]) -> None:
        """Give modules the names that the layers use, by a family's `tensor_name`."""
        self._adapters = [_renamed(adapter, tensor_name) for adapter in self._adapters]

    def targets(self, *modules: str) -> bool:
        """Whether any adapter has any of these modules."""
        return any(module in adapter.modules for module in modules for adapter in self._adapters)

    def adapt(self, linear: Linear, matrix: MatrixSpec) -> Linear:
        """Return a product that adds each row's adapter to `linear`, if any adapter targets it."""
        if not self.targets(*matrix.outputs):
            return linear
        product = self.product(matrix)

        def adapted(x: Tensor) -> Tensor:
            out = linear(x)
            product.add_to(out, x)
            return out

        return adapted

    def product(self, matrix: MatrixSpec) -> LoraProduct:
        """Make the slots for a matrix that an adapter targets, and each adapter's shard of it."""
        inputs, parts, end = as_shard(matrix.inputs), [], 0
        for module, outputs in matrix.parts:
            start, end = end, end + as_shard(outputs).padded_size
            if self.targets(module):
                parts.append((module, as_shard(outputs), range(start, end)))
                self._adapted.add(module)
        lora_rank = max(
            adapter.modules[module].rank
            for adapter in self._adapters
            for module in matrix.outputs
            if module in adapter.modules
        )
        columns = [own for _, _, own in parts]
        product = self.kernel.product(LoraShape(inputs.padded_size, end, columns, lora_rank))
        for index, (module, shard, _) in enumerate(parts):
            for slot, tensors in enumerate(self.slot_tensors):
                tensors += product.slot_tensors(slot, index)
            for adapter in self._adapters:
                a, b = self._shards(adapter, module, inputs, shard, lora_rank)
                self.host_tensors[adapter.digest] += product.pack(a, b)
        return product

    def finish(self) -> None:
        """Refuse any module that no product has taken, and let go of the files' contents."""
        for adapter in self._adapters:
            if unused := adapter.modules.keys() - self._adapted:
                more = f", and {len(unused) - 1} more," if len(unused) > 1 else ""
                raise StartupError(
                    f"cannot use the adapter {adapter.name!r}: {min(unused)}{more} is no layer of"
                    " this model that takes an adapter. Routed experts, their router and kv_b_proj"
                    " take none"
                )
        self._adapters = []

    def _shards(
        self, adapter: Adapter, module: str, inputs: Shard, outputs: Shard, lora_rank: int
    ) -> tuple[Tensor, Tensor]:
        """This rank's A and scaled B, padded. They are zeros if the adapter lacks the module."""
        a = torch.zeros(lora_rank, inputs.padded_size, dtype=self._backend.dtype)
        b = torch.zeros(outputs.padded_size, lora_rank, dtype=self._backend.dtype)
        if own := adapter.modules.get(module):
            try:
                whole_a, whole_b = _matrices(own, outputs.full_size, inputs.full_size, a.dtype)
            except ValueError as error:
                refusal = f"cannot use the adapter {adapter.name!r}: {module} {error}"
                raise StartupError(refusal) from error
            a[: own.rank, : len(inputs.indices)] = whole_a[:, inputs.as_slice]
            b[: len(outputs.indices), : own.rank] = whole_b[outputs.as_slice]
        return a, b


def _matrices(
    module: LoraModule, outputs: int, inputs: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    if (shape := (module.b.shape[0], module.a.shape[1])) != (outputs, inputs):
        raise ValueError(f"is {shape}, and {(outputs, inputs)} in this model")
    a, b = _tensor(module.a).to(dtype), (_tensor(module.b).float() * module.scale).to(dtype)
    # Rows with other adapters may be multiplied by these too, as zeros.
    if not (a.isfinite().all() and b.isfinite().all()):
        raise ValueError(f"has weights that are not finite in {dtype}")
    return a, b


def _tensor(matrix: StoredMatrix) -> Tensor:
    return torch.frombuffer(matrix.data, dtype=getattr(torch, matrix.dtype)).view(matrix.shape)


def _renamed(adapter: Adapter, tensor_name: Callable[[str], str | None]) -> Adapter:
    modules, skipped = {}, []
    for stored, module in adapter.modules.items():
        if (name := tensor_name(f"{stored}.weight")) is None:
            skipped.append(stored)
        elif (name := name.removesuffix(".weight")) in modules:
            raise StartupError(f"cannot use the adapter {adapter.name!r}: it has {name} twice")
        else:
            modules[name] = module
    if skipped:
        logger.warning(
            "The adapter %r has %d modules, such as %s, in parts that text never uses.",
            adapter.name,
            len(skipped),
            skipped[0],
        )
    return adapter._replace(modules=modules)
