"""What the API knows of the model without asking a worker."""

import secrets
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from cluster.api.pipeline.chat_format import ChatFormat
from cluster.api.protocol.errors import ApiError
from cluster.api.protocol.sampling_fields import SamplingFields
from cluster.api.tokenization.tokenizer import Tokenizer
from cluster.config.settings import GENERATION_KEYS, Config
from workers.config.errors import StartupError
from workers.models.loading.adapter_files import read_adapters
from workers.models.loading.files import read_json


class GenerationDefaults(SamplingFields):
    """The part of `generation_config.json` that fills in what a request leaves out."""

    max_new_tokens: NonNegativeInt | None = None
    # As in vLLM, a `max_new_tokens` from the operator also bounds what a request asks for.
    limits_every_request: bool = False

    def capped(self, max_tokens: int) -> int:
        """The limit that holds for a request, under the operator's."""
        if self.limits_every_request and self.max_new_tokens:
            return min(max_tokens, self.max_new_tokens)
        return max_tokens


class ServedModel:
    """The model's names, adapters, tokenizer, chat format and sampling defaults."""

    def __init__(self, config: Config, folder: Path) -> None:
        if both := config.lora_modules.keys() & config.model_names:
            raise StartupError(f"{min(both)!r} is the name of both an adapter and the model")
        # The digest of each adapter, by name.
        self.adapters = {adapter.name: adapter.digest for adapter in read_adapters(config)}
        self.names = [*config.model_names, *self.adapters]  # that a request may ask for
        self.name = self.names[0]  # in metrics, and in the base model's answers
        self.tokenizer = Tokenizer(
            folder,
            config.chat_template,
            config.tool_call_parser,
            config.default_chat_template_kwargs,
        )
        self.chat_format = ChatFormat(
            self.tokenizer, config.tool_call_parser, config.reasoning_parser
        )
        self.defaults = _read_defaults(config, folder / "generation_config.json")
        self._shares_prefixes = config.prefix_caching

    def cache_salt(self, requested: str) -> str:
        """The salt of a request's blocks. A random one turns prefix caching off."""
        return requested if self._shares_prefixes else secrets.token_hex(16)

    def check_name(self, name: str | None) -> None:
        if name is not None and name not in self.names:
            served = " and ".join(map(repr, self.names))
            raise ApiError("model", f"this server has only {served}", status=404)

    def answer_name(self, requested: str | None) -> str:
        """The `model` of the answer to a request that asked for this one."""
        return requested if requested and requested in self.adapters else self.name


def _read_defaults(config: Config, path: Path) -> GenerationDefaults:
    written = read_json(path) if config.generation_config == "auto" and path.is_file() else {}
    overrides = config.override_generation_config
    values: dict[str, Any] = {"limits_every_request": "max_new_tokens" in overrides}
    values |= {key: value for key, value in (written | overrides).items() if key in GENERATION_KEYS}
    try:
        return GenerationDefaults.parse(values)
    except ApiError as error:
        source = "override_generation_config" if error.param in overrides else path
        raise StartupError(f"cannot use {source}: {error}") from error
