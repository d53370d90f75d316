"""From a model's folder to its family, its limits and its weights."""

from pathlib import Path

import torch

from workers.backends.base import Backend
from workers.backends.collective import SINGLE_RANK_GROUP, TensorParallelGroup
from workers.config.errors import StartupError
from workers.config.settings import WorkerConfig
from workers.models.base import Model
from workers.models.families.registry import family_of
from workers.models.layers.loader import LayerLoader
from workers.models.loading.checkpoint import CheckpointReader, RandomWeights
from workers.models.loading.end_tokens import end_tokens
from workers.models.loading.files import locate, read_json
from workers.models.loading.tensor_files import open_checkpoint
from workers.models.quantization.registry import quantization_method
from workers.models.weights.reader import WeightReader
from workers.protocol.messages import ModelLimits


class ModelSource:
    """A model that is known to be supported. Its weights are neither fetched nor read yet."""

    def __init__(self, settings: WorkerConfig) -> None:
        self._settings = settings
        self.folder = locate(settings.model, weights=False)
        written = read_json(path := self.folder / "config.json")
        family = family_of(written)
        self._model_class = family.model
        try:
            self._config = config = family.config.from_file(written)
            self._quantization = quantization_method(written)
        except ValueError as error:
            raise StartupError(f"cannot use {path}: {error}") from error
        self.fits_float16 = config.FITS_FLOAT16
        if settings.dtype == "float16" and not self.fits_float16:
            raise StartupError("this model overflows float16; try --dtype bfloat16 or float32")
        self.shape = config.shape
        self.hidden_size = config.hidden_size
        dtype = vars(torch).get(config.dtype or config.torch_dtype or "")
        self.stored_dtype = dtype if isinstance(dtype, torch.dtype) else torch.float32
        self.limits = ModelLimits(config.vocab_size, self._context(), self._eos_tokens())

    def fetch_weights(self) -> Path:
        return locate(self._settings.model, weights=not self._settings.random_weights)

    def check_tp_size(self, tp_size: int, setting: str = "tensor_parallel") -> None:
        if not (shape := self.shape).divides(tp_size):
            tp_sizes = ", ".join(str(n) for n in range(1, shape.heads + 1) if shape.divides(n))
            raise StartupError(
                f"{setting} is {tp_size}, which cannot divide the model's {shape.heads} heads"
                f" and {shape.kv_heads} KV heads; these can: {tp_sizes}"
            )

    def weight_bytes(self, backend: Backend, tp_size: int) -> int:
        """Estimate what the weights take on each of this many ranks."""
        config = self._config
        sizes = self._quantization.bytes_per_weight(backend, self.stored_dtype)
        table = config.vocab_size * config.hidden_size // tp_size
        total = table * backend.dtype.itemsize
        if not config.tie_word_embeddings:
            total += table * backend.weight_size(self.stored_dtype)
        return total + round(self._model_class.layer_bytes(config, sizes, tp_size))

    def load(
        self, backend: Backend, ranks: TensorParallelGroup = SINGLE_RANK_GROUP
    ) -> tuple[Model, dict[str, str]]:
        """Return this rank's shard, and the identity of its KV, which no `tp_size` changes."""
        self.check_tp_size(ranks.tp_size)
        reader = self._open_weights(backend, ranks)
        loader = LayerLoader(reader, self._quantization, self.limits.context_tokens)
        model = self._model_class(self._config, loader)
        reader.finish()
        return model, model.identity | {"weights": reader.fingerprint()}

    def _open_weights(self, backend: Backend, ranks: TensorParallelGroup) -> WeightReader:
        if self._settings.random_weights:
            return RandomWeights(self.stored_dtype, backend, ranks)
        stored = open_checkpoint(self.fetch_weights())
        renamed = {name: stored[key] for key in stored if (name := self._config.tensor_name(key))}
        return CheckpointReader(renamed, backend, ranks)

    def _context(self) -> int:
        asked, most = self._settings.max_model_len, self._config.context
        if asked and asked > most:
            raise StartupError(f"max_model_len is {asked}, but the model's context is {most}")
        return asked or most

    def _eos_tokens(self) -> frozenset[int]:
        generation = self.folder / "generation_config.json"
        eos = read_json(generation).get("eos_token_id") if generation.is_file() else None
        if eos is None:
            eos = self._config.eos_token_id
        tokens = [
            *(eos if isinstance(eos, list) else [eos]),
            *end_tokens(self.folder, self._settings.chat_template),
        ]
        return frozenset(
            t for t in tokens if isinstance(t, int) and 0 <= t < self._config.vocab_size
        )
