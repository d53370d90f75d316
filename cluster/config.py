"""Every setting. Each is a flag, a key of a config file and an argument of `build`."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError

from workers.config import WorkerConfig
from workers.errors import StartupError

Disaggregate = Literal["auto", "always", "never"]


class Config(WorkerConfig):
    prefill: NonNegativeInt = Field(1, description="prefill workers; 0 is colocated serving")
    decode: PositiveInt = Field(1, description="decode workers")
    disaggregate: Disaggregate = Field("auto", description="when a prefill worker takes the prompt")
    adaptive_roles: bool = Field(
        False, description="move workers between roles to meet two targets"
    )
    ttft_target_s: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="for adaptive roles: time to first token"
    )
    tbt_target_s: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="for adaptive roles: time between tokens"
    )
    host: str = Field("127.0.0.1", min_length=1, description="address to listen on")
    port: int = Field(8000, ge=1, le=65535, description="port to listen on")
    address: str | None = Field(None, description="join this Ray cluster, and embed none")
    served_model_name: str | None = Field(None, description="name in the API; by default MODEL")
    max_queued_requests: PositiveInt = Field(
        1024, description="requests that may wait for their first token; more get a 429"
    )
    recovery_timeout_s: float = Field(
        300,
        gt=0,
        allow_inf_nan=False,
        description="how long a stream waits for a worker, or for its client to read",
    )

    @property
    def worker(self) -> WorkerConfig:
        return WorkerConfig(**self.model_dump(include=set(WorkerConfig.model_fields)))

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model


def parse_config(*layers: Mapping[Any, Any]) -> Config:
    """Later layers win. Keys may have dashes or underscores, and an empty value is the default."""
    settings = {str(key).replace("-", "_"): v for layer in layers for key, v in layer.items()}
    for key, value in settings.items():
        if key not in Config.model_fields:
            nearest = difflib.get_close_matches(key, Config.model_fields, n=1)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise StartupError(f"unknown setting {key!r}{hint}")
        # YAML reads `no` and `yes` as booleans, which would pass for 0 and 1.
        if isinstance(value, bool) and Config.model_fields[key].annotation is not bool:
            raise StartupError(f"{key} cannot be {str(value).lower()}")
    if settings.get("model") is None:
        raise StartupError("no model: name one, as in `baton serve MODEL`, or set `model`")
    try:
        config = Config(**{key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"{first['loc'][0]} is {first['input']!r}: {first['msg']}") from error
    _check_adaptive_roles(config)
    return config


def _check_adaptive_roles(config: Config) -> None:
    targets = config.ttft_target_s, config.tbt_target_s
    if not config.adaptive_roles:
        if any(targets):
            raise StartupError("ttft_target_s and tbt_target_s do nothing without adaptive_roles")
    elif not all(targets):
        raise StartupError("adaptive_roles needs both ttft_target_s and tbt_target_s")
    elif config.prefill + config.decode < 2:
        raise StartupError("adaptive_roles needs at least two workers")
    elif config.disaggregate == "never":
        raise StartupError("adaptive_roles would leave workers idle when disaggregate is never")


def read_config_file(path: Path) -> Mapping[Any, Any]:
    try:
        with path.open("rb") as file:
            settings = yaml.safe_load(file)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise StartupError(f"cannot read the config file: {error}") from error
    if not isinstance(settings, dict | None):
        raise StartupError(f"{path} must hold lines of the form `key: value`")
    return settings or {}
