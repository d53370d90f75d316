"""From a model's folder to its family, its limits and its weights."""

from pathlib import Path

import torch
from transformers import AutoConfig

from workers.backends.base import Backend
from workers.config import WorkerConfig
from workers.errors import StartupError
from workers.models.base import Model
from workers.models.files import locate, read_json
from workers.models.gpt_neo import GptNeo
from workers.models.llama import Llama
from workers.models.stored import open_shards
from workers.models.weights import Checkpoint, RandomWeights, Weights
from workers.protocol import ModelLimits

FAMILIES: dict[str, type[Model]] = {"llama": Llama, "gpt_neo": GptNeo}


class ModelSource:
    """A model that is known to be supported. Its weights are neither fetched nor read yet."""

    def __init__(self, settings: WorkerConfig) -> None:
        self._settings = settings
        self.folder = locate(settings.model, weights=False)
        model_type = read_json(self.folder / "config.json").get("model_type")
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            supported = " and ".join(FAMILIES)
            raise StartupError(f"model_type {model_type!r} is not supported; {supported} are")
        try:
            self._config = config = AutoConfig.from_pretrained(self.folder)
        except Exception as error:  # each config class validates in its own way
            raise StartupError(f"cannot use {self.folder / 'config.json'}: {error}") from error
        if getattr(config, "quantization_config", None):
            raise StartupError("quantization_config is not supported")
        self._family = FAMILIES[model_type]
        self.shape = self._family.attention_shape(config)
        self.width: int = config.hidden_size
        self.stored_dtype = config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32
        self.limits = ModelLimits(config.vocab_size, self._context(), self._eos_tokens())

    def fetch_weights(self) -> Path:
        return locate(self._settings.model, weights=not self._settings.random_weights)

    def load(self, backend: Backend) -> tuple[Model, dict[str, str]]:
        """The model, and all that identifies the KV that it makes."""
        weights: Weights = (
            RandomWeights(self.stored_dtype, backend)
            if self._settings.random_weights
            else Checkpoint(open_shards(self.fetch_weights()), backend)
        )
        model = self._family(self._config, weights, backend, self.limits.context_tokens)
        return model, model.identity | {"weights": weights.fingerprint}

    def _context(self) -> int:
        asked, most = self._settings.max_model_len, int(self._config.max_position_embeddings)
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
