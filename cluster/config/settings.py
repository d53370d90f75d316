"""Every setting. Each is a flag, a key of a config file and an argument of `build`."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from cluster.config.api_keys import API_KEY_VARIABLES, read_api_keys
from cluster.config.files import read_generation_config, read_template
from cluster.config.layers import Spellings
from cluster.config.values import as_adapters, as_host, as_items, as_object, as_origin, as_size
from workers.config.errors import StartupError
from workers.config.settings import WorkerConfig
from workers.protocol.messages import Role

logger = logging.getLogger(__name__)

# The keys of a generation config that Baton heeds.
GENERATION_KEYS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "max_new_tokens",
    "eos_token_id",
)
DOWNLOAD_DIR_IS_LOCAL = (
    "download_dir cannot reach the nodes of a Ray cluster; set HF_HUB_CACHE where Ray starts"
)

Disaggregate = Literal["auto", "always", "never"]
_Delay = Annotated[float, Field(ge=0, allow_inf_nan=False)]
# Ray counts resources to four places, and cannot give a rank part of a second GPU.
_Cores = Annotated[float, Field(ge=0.0001, allow_inf_nan=False)]
_Gpus = Annotated[float, Field(ge=0.0001, le=1)]
_TpSize = Annotated[int, Field(ge=1, le=64)]
_Name = Annotated[str, Field(min_length=1)]
_Revision = Annotated[str, Field(pattern=r"^[^\s./][^\s/]*(/[^\s./][^\s/]*)*$")]
_Names = Annotated[list[_Name], Field(min_length=1)]
# vLLM's names for its parsers.
_ToolCallParser = Literal[
    "auto",
    "none",
    "deepseek_v3",
    "deepseek_v31",
    "glm45",
    "glm47",
    "granite",
    "granite4",
    "hermes",
    "kimi_k2",
    "llama3_json",
    "minimax_m2",
    "mistral",
    "openai",
    "qwen3_coder",
    "qwen3_xml",
]
_ReasoningParser = Literal[
    "auto",
    "none",
    "deepseek_r1",
    "deepseek_v3",
    "glm45",
    "glm47",
    "granite",
    "kimi_k2",
    "minimax_m2",
    "minimax_m2_append_think",
    "mistral",
    "openai_gptoss",
    "qwen3",
]
_Origins = Annotated[list[Annotated[str, AfterValidator(as_origin)]], BeforeValidator(as_items)]
_Hosts = Annotated[list[Annotated[str, AfterValidator(as_host)]], BeforeValidator(as_items)]


class RoleSettings(NamedTuple):
    """The count and the resources of one role's workers."""

    workers: int
    most_workers: int
    cpus: float | None
    gpus: float | None
    resource: str | None
    tp_size: int

    @property
    def autoscales(self) -> bool:
        return self.most_workers > self.workers


class Config(WorkerConfig):
    """A whole deployment's settings."""

    revision: _Revision | None = Field(
        None, description="the branch, tag or commit of a hub model; by default main"
    )
    draft_revision: _Revision | None = Field(None, description="the same for the draft model")
    download_dir: _Name | None = Field(
        None,
        description="where hub models are kept, with the embedded Ray only; by default"
        " $HF_HUB_CACHE",
    )
    prefill: NonNegativeInt = Field(
        1,
        description="prefill workers; 0 is colocated serving, which is chosen when no count is"
        " given and the GPUs hold only one worker",
    )
    decode: PositiveInt = Field(1, description="decode workers")
    tensor_parallel: _TpSize = Field(
        1, description="ranks of each worker, each with a GPU or cores"
    )
    prefill_tensor_parallel: _TpSize | None = Field(None, description="the same for prefill alone")
    decode_tensor_parallel: _TpSize | None = Field(None, description="the same for decode alone")
    ingress: PositiveInt = Field(1, description="processes that serve the API")
    disaggregate: Disaggregate = Field(
        "auto", description="when a prefill worker takes the prompt; auto is when that costs less"
    )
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
    api_key: SecretStr | None = Field(
        None,
        description="bearer tokens, of which a client sends one; by default the lines of"
        f" ${' or $'.join(API_KEY_VARIABLES)}",
    )
    ssl_certfile: _Name | None = Field(
        None, description="serve only HTTPS, to probes too, with this PEM certificate"
    )
    ssl_keyfile: _Name | None = Field(None, description="its private key, if in another file")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info",
        description="info logs each request, and the throughput every 10 s; debug adds probes;"
        " warning keeps failed requests and workers' deaths",
    )
    access_log: bool = Field(True, description="log a line for each request; on by default")
    log_stats: bool = Field(
        True, description="log the throughput and the use of the cache; on by default"
    )
    allow_no_api_key: bool = Field(
        False, description="let a Serve config open the API beyond loopback with no key"
    )
    allowed_origins: _Origins = Field(
        [],
        description="sites whose pages may call the API, as https://a.example,http://b:3000;"
        " their hosts are allowed too",
    )
    allowed_hosts: _Hosts = Field(
        [], description="names under which a proxy may reach a server on loopback"
    )
    address: str | None = Field(
        None,
        description="join this Ray cluster, and embed none; the API listens on this node until the"
        " command ends, and a Serve that is not yet running starts without HTTP proxies",
    )
    served_model_name: str | _Names | None = Field(
        None, description="names in the API, of which answers give the first; by default MODEL"
    )
    generation_config: _Name = Field(
        "auto",
        description="the defaults of sampling: the model's (auto), neutral ones (vllm), or those"
        " of a folder's generation_config.json",
    )
    default_chat_template_kwargs: dict[str, Any] = Field(
        {}, description="variables of the chat template, unless a request gives its own"
    )
    prefix_caching: bool = Field(
        True,
        description="let a request reuse the KV of earlier ones; on by default, and off gives each"
        " request a random cache_salt",
    )
    tool_call_parser: _ToolCallParser = Field(
        "auto", description="how the model writes calls; auto reads its chat template"
    )
    reasoning_parser: _ReasoningParser = Field(
        "auto", description="how the model marks its reasoning; auto reads its chat template"
    )
    otlp_traces_endpoint: str | None = Field(
        None,
        pattern=r"^https?://[^\s/]+",
        description="send spans to this OTLP/HTTP collector, not gRPC; a URL with no path gets"
        " /v1/traces",
    )
    max_queued_requests: PositiveInt = Field(
        1024,
        description="requests of one API key that may wait for a first token at one ingress; more"
        " get a 429, but an eighth as many again are kept for salts that have few waiting",
    )
    scheduling_policy: Literal["fcfs", "priority"] = Field(
        "fcfs", description="priority lets a request's `priority` order those of its key and salt"
    )
    recovery_timeout_s: float = Field(
        300,
        gt=0,
        allow_inf_nan=False,
        description="how long a request waits for a worker, or for its client to read",
    )
    max_prefill: PositiveInt | None = Field(
        None, description="autoscale prefill workers up to this"
    )
    max_decode: PositiveInt | None = Field(None, description="autoscale decode workers up to this")
    target_queued_tokens: PositiveInt = Field(
        8192, description="for autoscaling: prompt tokens that wait at each prefill worker"
    )
    target_kv_usage: float = Field(
        0.7, gt=0, lt=1, description="for autoscaling: the share of a decode worker's KV in use"
    )
    scale_up_delay_s: _Delay = Field(15, description="how long load lasts before workers are added")
    scale_down_delay_s: _Delay = Field(300, description="how long workers are spare before they go")
    prefill_cpus: _Cores | None = Field(None, description="cores for each prefill rank")
    decode_cpus: _Cores | None = Field(None, description="cores for each decode rank")
    prefill_gpus: _Gpus | None = Field(None, description="share of a GPU for each prefill rank")
    decode_gpus: _Gpus | None = Field(None, description="share of a GPU for each decode rank")
    prefill_resource: _Name | None = Field(
        None, description="a custom Ray resource, of which each prefill worker takes 1"
    )
    decode_resource: _Name | None = Field(None, description="the same for each decode worker")
    ingress_resource: _Name | None = Field(None, description="the same for each ingress")

    _read_sizes = field_validator(
        "max_model_len",
        "max_batch_tokens",
        "kv_cache_tokens",
        "draft_kv_cache_tokens",
        "typical_context_tokens",
        "target_queued_tokens",
        mode="before",
    )(as_size)
    _read_objects = field_validator(
        "hf_overrides", "override_generation_config", "default_chat_template_kwargs", mode="before"
    )(as_object)
    _read_adapters = field_validator("lora_modules", mode="before")(as_adapters)

    @field_validator("tool_call_parser", "reasoning_parser", mode="wrap")
    @classmethod
    def _advise_on_parser(cls, name: object, check: ValidatorFunctionWrapHandler) -> object:
        try:
            return check(name)
        except ValidationError as error:
            known = error.errors()[0]["ctx"]["expected"]
            raise ValueError(
                "Baton has no such parser; give 'none' to leave the model's marks in its text, or"
                f" keep vLLM if clients need them parsed. The choices are {known}"
            ) from None

    @property
    def roles(self) -> dict[Role, RoleSettings]:
        """The settings of each role that has workers."""
        prefill_tp = self.prefill_tensor_parallel or self.tensor_parallel
        decode_tp = self.decode_tensor_parallel or self.tensor_parallel
        prefill = self.prefill_cpus, self.prefill_gpus, self.prefill_resource, prefill_tp
        decode = self.decode_cpus, self.decode_gpus, self.decode_resource, decode_tp
        roles: dict[Role, RoleSettings] = {
            "prefill": RoleSettings(self.prefill, self.max_prefill or self.prefill, *prefill),
            "decode": RoleSettings(self.decode, self.max_decode or self.decode, *decode),
        }
        return {role: settings for role, settings in roles.items() if settings.workers}

    @property
    def worker(self) -> WorkerConfig:
        return WorkerConfig(**self.model_dump(include=set(WorkerConfig.model_fields)))

    @property
    def model_names(self) -> list[str]:
        given = self.served_model_name or self.model
        return [given] if isinstance(given, str) else given


SPELLINGS = Spellings(Config.model_fields)


def parse_config(*layers: Mapping[Any, Any]) -> Config:
    """Later layers and keys win, and an empty value is the default.

    A key may have dashes or underscores, and be vLLM's. Notices about those go to the log.
    """
    merged = SPELLINGS.merge(layers)
    settings = merged.settings
    if settings.get("model") is None:
        raise StartupError("no model: name one, as in `baton serve MODEL`, or set `model`")
    if "api_key" in settings:  # left blank, it must not open the API
        given = settings["api_key"]
        settings["api_key"] = read_api_keys("" if given is None else given)
    try:
        config = Config(**{key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        source = "" if merged.sources[name] == name else f", from {merged.sources[name]},"
        reason = first["msg"].removeprefix("Value error, ")
        raise StartupError(f"{name}{source} is {first['input']!r}: {reason}") from error
    _check_roles(config)
    _check_adaptive_roles(config)
    if config.download_dir and config.address:
        raise StartupError(DOWNLOAD_DIR_IS_LOCAL)
    config = _with_files_read(config)
    for notice in merged.notices:
        logger.warning(notice)
    if unread := [key for key in config.override_generation_config if key not in GENERATION_KEYS]:
        keys = ", ".join(unread)
        logger.warning("--override-generation-config has keys that do nothing: %s", keys)
    return config


def _with_files_read(config: Config) -> Config:
    read: dict[str, Any] = {}
    if config.chat_template:
        read["chat_template"] = read_template(config.chat_template)
    if config.generation_config not in ("auto", "vllm"):
        written = read_generation_config(config.generation_config)
        heeded = {key: written[key] for key in GENERATION_KEYS if key in written}
        read["override_generation_config"] = heeded | config.override_generation_config
    return config.model_copy(update=read)


def _check_roles(config: Config) -> None:
    if config.max_prefill and not config.prefill:
        raise StartupError("max_prefill needs a prefill of 1 or more, whose queue shows the load")
    for kind in "cpus", "gpus":
        if len({getattr(settings, kind) is None for settings in config.roles.values()}) > 1:
            raise StartupError(f"give both prefill_{kind} and decode_{kind}, or neither")
    for role, settings in config.roles.items():
        if settings.most_workers < settings.workers:
            raise StartupError(f"max_{role} is below {role}, which is {settings.workers}")
        if settings.gpus and config.device == "cpu":
            raise StartupError(f"{role}_gpus does nothing when device is cpu")
        if settings.tp_size > 1 and (settings.gpus or 1) < 1:
            raise StartupError(f"{role}_gpus must be 1, since NCCL needs a whole GPU for each rank")
        if settings.autoscales and config.adaptive_roles:
            raise StartupError(
                f"adaptive_roles cannot be used with max_{role}: each would undo the other"
            )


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
