"""One rank's slices of tensors by name, and the layers that the back end makes of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from workers.backends.base import Backend, Linear
from workers.backends.collective import TensorParallelGroup
from workers.backends.experts import Experts
from workers.backends.fp8 import FP8, Fp8Weight, Matrix, scaled_linear, widened
from workers.config.errors import StartupError
from workers.models.quantization.compressed_tensors import Quantization
from workers.models.weights.checksum import Checksum
from workers.models.weights.shards import ALIGNMENT, Dimension, Shard, as_shard, vocabulary_shard

# Layers with the same input, by name, and the size of each. Their outputs lie side by side.
Outputs = Mapping[str, Dimension]


class WeightReader(ABC):
    def __init__(
        self, backend: Backend, ranks: TensorParallelGroup, quantization: Quantization | None
    ) -> None:
        self.backend, self.ranks = backend, ranks
        self._quantization = quantization
        self._checksum = Checksum()

    def fingerprint(self) -> str:
        """Of every element that any rank has loaded so far. All ranks must ask together."""
        return self._checksum.over(self.ranks, self.backend.device)

    def tensor(self, name: str, *shape: Dimension, dtype: torch.dtype | None = None) -> Tensor:
        cuts, dtype = [as_shard(dimension) for dimension in shape], dtype or self.backend.dtype
        whole = self._checked(name, tuple(cut.size for cut in cuts), dtype)
        # A copy, so that nothing stays mapped to a file that may change.
        tensor = torch.zeros([cut.length for cut in cuts], dtype=dtype, device=self.backend.device)
        part = tensor[tuple(slice(len(cut.own)) for cut in cuts)]
        part.copy_(whole[tuple(slice(cut.own.start, cut.own.stop) for cut in cuts)])
        if not self.ranks.rank or any(isinstance(d, Shard) and not d.is_repeat for d in shape):
            self._checksum.add(name, part, cuts)
        return tensor

    def integers(self, name: str, *shape: int) -> Tensor:
        """On the host, and no part of the fingerprint."""
        return self._checked(name, shape, torch.int64).to("cpu", torch.int64, copy=True)

    def linear(self, outputs: Outputs, inputs: int, bias: bool) -> Linear:
        return self._linear(self._matrix(outputs, inputs), self._bias(outputs, bias))

    def gated_linear(self, gate_up: Outputs, inputs: int, bias: bool, activation: str) -> Linear:
        backend = self.backend
        weight, biases = self._matrix(gate_up, inputs), self._bias(gate_up, bias)
        if activation == "silu" and isinstance(weight, Tensor):
            return backend.gated_linear(weight, biases)
        linear = self._linear(weight, biases)
        gate = backend.silu_and_mul if activation == "silu" else backend.gelu_and_mul
        return lambda x: gate(linear(x))

    def row_parallel_linear(self, name: str, outputs: int, inputs: Shard, bias: bool) -> Linear:
        """From this rank's share of the inputs to the whole result."""
        ranks, biases = self.ranks, self._bias({name: outputs}, bias)
        linear = self._linear(self._matrix({name: outputs}, inputs), None if ranks.rank else biases)
        return linear if ranks.tp_size == 1 else lambda x: ranks.sum(linear(x))

    def experts(
        self, names: list[str], projections: tuple[str, str, str], inner: Shard, hidden: int
    ) -> Experts:
        """Their results are still to be summed over the ranks."""
        gate, up, down = projections
        gate_ups = ({f"{name}.{gate}": inner, f"{name}.{up}": inner} for name in names)
        return self.backend.experts(
            self._stacked([self._matrix(gate_up, hidden) for gate_up in gate_ups]),
            self._stacked([self._matrix({f"{name}.{down}": hidden}, inner) for name in names]),
        )

    def embedding_and_head(
        self, name: str, vocab_size: int, width: int, tied: bool
    ) -> tuple[Callable[[Tensor], Tensor], Linear]:
        """Each gives the whole result."""
        ranks, cut = self.ranks, vocabulary_shard(vocab_size, self.ranks)
        has_head = self.has("lm_head.weight")
        # Of two tied tensors, `safetensors` keeps the first by name.
        if tied and has_head and not (self.has(f"{name}.weight") or self._is_fp8("lm_head")):
            name, has_head = "lm_head", False
        table = self.tensor(f"{name}.weight", cut, width)
        embedding, own = self.backend.embedding(table), None
        # `transformers` prefers a head in the checkpoint to a config that says it is tied.
        if not tied or has_head:
            own = self._matrix({"lm_head": cut}, width)
        if own is None or (tied and isinstance(own, Tensor) and torch.equal(own, table)):
            head = embedding.as_linear()
        else:
            head = self._linear(own, None)
        if ranks.tp_size == 1:
            return embedding.look_up, head

        def look_up(tokens: Tensor) -> Tensor:
            rows = tokens - ranks.rank * cut.length
            own = rows.clamp(0, cut.length - 1)
            return ranks.sum(embedding.look_up(own).masked_fill_((own != rows)[:, None], 0))

        return look_up, lambda x: ranks.gather(head(x))[:, :vocab_size].contiguous()

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether a tensor that is optional is there."""

    @abstractmethod
    def finish(self) -> None:
        """Raises `StartupError` if a tensor is left over."""

    @abstractmethod
    def _is_fp8(self, module: str) -> bool: ...

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """All of it, fit to become `dtype`. Of a file, only what is then copied is read."""

    def _checked(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = self._read(name, shape, dtype)
        if tensor.shape != shape:
            raise StartupError(f"tensor {name} is {tuple(tensor.shape)}; the config says {shape}")
        return tensor

    def _linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        if isinstance(weight, Fp8Weight):
            return scaled_linear(weight, bias)
        return self.backend.linear(weight, bias)

    def _bias(self, outputs: Outputs, bias: bool) -> Tensor | None:
        parts = [self.tensor(f"{name}.bias", size) for name, size in outputs.items() if bias]
        return torch.cat(parts) if bias else None

    def _matrix(self, outputs: Outputs, inputs: Dimension) -> Matrix:
        """It stays in FP8 only if the back end can multiply it so."""
        parts = [self._one_matrix(name, size, inputs) for name, size in outputs.items()]
        sizes = sum(as_shard(size).length for size in outputs.values()), as_shard(inputs).length
        is_aligned = not any(size % ALIGNMENT for size in sizes)
        joined = self._joined(parts, torch.cat, self.backend.has_fp8_linear and is_aligned)
        if isinstance(joined, Fp8Weight) and joined.input_scale is not None:
            return joined._replace(input_scale=joined.input_scale.amax(0, keepdim=True))
        return joined

    def _stacked(self, parts: list[Matrix]) -> Matrix:
        return self._joined(parts, torch.stack, self.backend.has_fp8_experts)

    def _joined(
        self, parts: list[Matrix], join: Callable[[list[Tensor]], Tensor], may_be_fp8: bool
    ) -> Matrix:
        fp8 = [part for part in parts if isinstance(part, Fp8Weight)]
        if not may_be_fp8 or len(fp8) < len(parts):
            return join([widened(part, self.backend.dtype) for part in parts])
        static = [part.input_scale for part in fp8 if part.input_scale is not None]
        values, scales = join([part.values for part in fp8]), join([part.scales for part in fp8])
        return Fp8Weight(values, scales, join(static) if static else None)

    def _one_matrix(self, name: str, outputs: Dimension, inputs: Dimension) -> Matrix:
        if not (self._quantization and self._is_fp8(name)):
            return self.tensor(f"{name}.weight", outputs, inputs)
        values = self.tensor(f"{name}.weight", outputs, inputs, dtype=FP8)
        scales = self.tensor(f"{name}.weight_scale", outputs, 1, dtype=torch.float32)[:, 0]
        matrix = Fp8Weight(values, scales, None)
        match self._quantization.inputs:
            case "dynamic":
                return matrix
            case "static":
                return Fp8Weight(
                    values, scales, self.tensor(f"{name}.input_scale", 1, dtype=torch.float32)
                )
            case None:
                return widened(matrix, self.backend.dtype)
