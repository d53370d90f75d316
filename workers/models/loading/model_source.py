"""From a model's folder to its family, its limits and its weights."""

from pathlib import Path
from typing import Any

import torch

from workers.backends.base import Backend
from workers.backends.collective import SINGLE_RANK_GROUP, TensorParallelGroup
from workers.config.errors import StartupError
from workers.config.settings import WorkerConfig
from workers.models.base import Model
from workers.models.families import gemma, llama, mistral, qwen
from workers.models.families.decoder import Decoder
from workers.models.families.gpt_neo import GptNeo, GptNeoConfig
from workers.models.families.model_config import ModelConfig
from workers.models.loading.checkpoint import CheckpointReader, RandomWeights
from workers.models.loading.end_tokens import end_tokens
from workers.models.loading.files import locate, read_json
from workers.models.loading.tensor_files import open_checkpoint
from workers.models.quantization.compressed_tensors import read_quantization
from workers.models.weights.reader import WeightReader
from workers.protocol.messages import ModelLimits

FAMILIES: dict[str, tuple[type[Model], type[ModelConfig]]] = {
    "llama": (Decoder, llama.LlamaConfig),
    "mistral": (Decoder, mistral.MistralConfig),
    "ministral": (Decoder, mistral.MinistralConfig),
    "mixtral": (Decoder, mistral.MixtralConfig),
    "qwen2": (Decoder, qwen.Qwen2Config),
    "qwen3": (Decoder, qwen.Qwen3Config),
    "qwen3_moe": (Decoder, qwen.Qwen3MoeConfig),
    "gemma2": (Decoder, gemma.Gemma2Config),
    "gemma3_text": (Decoder, gemma.Gemma3TextConfig),
    "gemma3": (Decoder, gemma.Gemma3Config),
    "gpt_neo": (GptNeo, GptNeoConfig),
}


class ModelSource:
    """A model that is known to be supported. Its weights are neither fetched nor read yet."""

    def __init__(self, settings: WorkerConfig) -> None:
        self._settings = settings
        self.folder = locate(settings.model, weights=False)
        written = read_json(path := self.folder / "config.json")
        self._family, schema = _family_of(written)
        quantization = written.get("quantization_config") or written.get("compression_config")
        try:
            self._config = config = schema.from_file(written)
            self._quantization = read_quantization(quantization) if quantization else None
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
            tp_sizes = ", ".join(str(w) for w in range(1, shape.heads + 1) if shape.divides(w))
            raise StartupError(
                f"{setting} is {tp_size}, which cannot divide the model's {shape.heads} heads"
                f" and {shape.kv_heads} KV heads; these can: {tp_sizes}"
            )

    def weight_bytes(self, backend: Backend, tp_size: int) -> int:
        """About what the weights take on each of this many ranks."""
        config, fp8, size = self._config, self._quantization, backend.dtype.itemsize
        table = config.vocab_size * config.hidden_size // tp_size
        layers = self._family.layer_weights(config, tp_size)
        plain = backend.weight_size(self.stored_dtype)
        linear, expert = size if fp8 else plain, size
        if fp8 and fp8.inputs:
            linear = 1 if backend.has_fp8_linear else linear
            expert = 1 if backend.has_fp8_experts else expert
        head = 0 if config.tie_word_embeddings else table
        return table * size + head * plain + layers.linear * linear + layers.experts * expert

    def load(
        self, backend: Backend, ranks: TensorParallelGroup = SINGLE_RANK_GROUP
    ) -> tuple[Model, dict[str, str]]:
        """This rank's slice, and all that identifies the model's KV, the same at every width."""
        self.check_tp_size(ranks.tp_size)
        weights = self._weights(backend, ranks)
        model = self._family(self._config, weights, self.limits.context_tokens)
        weights.finish()
        return model, model.identity | {"weights": weights.fingerprint()}

    def _weights(self, backend: Backend, ranks: TensorParallelGroup) -> WeightReader:
        if self._settings.random_weights:
            return RandomWeights(self.stored_dtype, backend, ranks, self._quantization)
        stored = open_checkpoint(self.fetch_weights())
        own = {name: stored[key] for key in stored if (name := self._config.tensor_name(key))}
        return CheckpointReader(own, backend, ranks, self._quantization)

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


def _family_of(written: dict[str, Any]) -> tuple[type[Model], type[ModelConfig]]:
    model_type, names = written.get("model_type"), written.get("architectures")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        supported = ", ".join(FAMILIES)
        raise StartupError(f"model_type {model_type!r} is not supported; these are: {supported}")
    # The first Llamas spell theirs `LLaMAForCausalLM`, and converted models keep another family's.
    known = {schema.ARCHITECTURE.lower() for _, schema in FAMILIES.values()}
    if names and not (isinstance(names, list) and any(str(n).lower() in known for n in names)):
        wanted = FAMILIES[model_type][1].ARCHITECTURE
        raise StartupError(f"architectures {names!r} is not supported; {wanted} is")
    return FAMILIES[model_type]
