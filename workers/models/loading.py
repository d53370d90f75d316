"""From a model's folder to its family, its limits and its weights."""

from pathlib import Path

import torch

from workers.backends.base import Backend
from workers.config import WorkerConfig
from workers.errors import StartupError
from workers.models.base import Model
from workers.models.configs import GptNeoConfig, LlamaConfig, ModelConfig
from workers.models.files import locate, read_json
from workers.models.gpt_neo import GptNeo
from workers.models.llama import Llama
from workers.models.stored import open_shards
from workers.models.weights import Checkpoint, RandomWeights, Weights
from workers.protocol import ModelLimits
from workers.ranks.collective import ALONE, Ranks

FAMILIES: dict[str, tuple[type[Model], type[ModelConfig]]] = {
    "llama": (Llama, LlamaConfig),
    "gpt_neo": (GptNeo, GptNeoConfig),
}


class ModelSource:
    """A model that is known to be supported. Its weights are neither fetched nor read yet."""

    def __init__(self, settings: WorkerConfig) -> None:
        self._settings = settings
        self.folder = locate(settings.model, weights=False)
        written = read_json(path := self.folder / "config.json")
        model_type = written.get("model_type")
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            supported = " and ".join(FAMILIES)
            raise StartupError(f"model_type {model_type!r} is not supported; {supported} are")
        for name in "quantization_config", "per_layer_config":
            if written.get(name):
                raise StartupError(f"{name} is not supported")
        self._family, schema = FAMILIES[model_type]
        try:
            self._config = config = schema.from_dict(written)
        except ValueError as error:
            raise StartupError(f"cannot use {path}: {error}") from error
        self.shape = self._family.attention_shape(config)
        self.width = config.hidden_size
        dtype = vars(torch).get(config.dtype or config.torch_dtype or "")
        self.stored_dtype = dtype if isinstance(dtype, torch.dtype) else torch.float32
        self.limits = ModelLimits(config.vocab_size, self._context(), self._eos_tokens())

    def fetch_weights(self) -> Path:
        return locate(self._settings.model, weights=not self._settings.random_weights)

    def check_width(self, width: int) -> None:
        if not (shape := self.shape).divides(width):
            widths = ", ".join(str(w) for w in range(1, shape.heads + 1) if shape.divides(w))
            raise StartupError(
                f"tensor_parallel is {width}, which cannot divide the model's {shape.heads} heads"
                f" and {shape.kv_heads} KV heads; these can: {widths}"
            )

    def weight_bytes(self, backend: Backend, width: int) -> int:
        """About what the weights take on each of this many ranks."""
        config = self._config
        table = config.vocab_size * config.hidden_size // width
        matrices = self._family.layer_weights(config, width)
        matrices += 0 if config.tie_word_embeddings else table
        return table * backend.dtype.itemsize + matrices * backend.weight_size(self.stored_dtype)

    def load(self, backend: Backend, ranks: Ranks = ALONE) -> tuple[Model, dict[str, str]]:
        """This rank's slice, and all that identifies the model's KV, the same at every width."""
        self.check_width(ranks.width)
        weights: Weights = (
            RandomWeights(self.stored_dtype, backend, ranks)
            if self._settings.random_weights
            else Checkpoint(open_shards(self.fetch_weights()), backend, ranks)
        )
        model = self._family(self._config, weights, backend, self.limits.context_tokens)
        return model, model.identity | {"weights": weights.fingerprint()}

    def _context(self) -> int:
        asked, most = self._settings.max_model_len, self._config.max_position_embeddings
        if asked and asked > most:
            raise StartupError(f"max_model_len is {asked}, but the model's context is {most}")
        return asked or most

    def _eos_tokens(self) -> frozenset[int]:
        generation = self.folder / "generation_config.json"
        eos = read_json(generation).get("eos_token_id") if generation.is_file() else None
        if eos is None:
            eos = self._config.eos_token_id
        tokens = eos if isinstance(eos, list) else [eos]
        return frozenset(
            t for t in tokens if isinstance(t, int) and 0 <= t < self._config.vocab_size
        )
