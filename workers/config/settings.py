"""The settings of one worker."""

import os
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator, model_validator

from workers.config.errors import StartupError

BUILT_IN_DRAFTS = "ngram", "mtp"  # the values of `draft_model` that name no files
DEFAULT_MAX_LORAS = 8


class WorkerConfig(BaseModel):
    """The settings that a worker reads. A deployment's `Config` adds the rest."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field(min_length=1, description="a hub name, or a folder of safetensors")
    device: Literal["auto", "cuda", "cpu"] = Field("auto", description="auto prefers a GPU")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="auto is the one that this device runs fast"
    )
    quantization: Literal["fp8", "compressed-tensors", "mxfp4"] | None = Field(
        None, description="fp8, compressed-tensors or mxfp4: refuse weights in any other format"
    )
    hf_overrides: dict[str, Any] = Field(
        {},
        description="keys that replace those of config.json, but not the draft's; a part such as"
        " text_config is merged",
    )
    # A worker reads it for the tokens that end an answer.
    override_generation_config: dict[str, Any] = Field(
        {},
        description="keys that replace those of generation_config.json: the defaults of sampling,"
        " eos_token_id, and max_new_tokens, which then caps every request",
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = Field(
        "auto", description="fp8 keeps and sends KV in 8 bits; auto is as dtype"
    )
    block_size: int = Field(16, ge=1, le=4096, description="tokens per KV block")
    kv_cache_tokens: PositiveInt | None = Field(
        None, description="KV capacity of each worker; by default from its share of memory"
    )
    typical_context_tokens: PositiveInt | None = Field(
        None,
        description="the length of request for which memory is divided between windows; by default"
        " 4096, or a quarter of the context if that is less",
    )
    host_cache_gib: float = Field(
        0,
        ge=0,
        allow_inf_nan=False,
        description="host memory for each worker's evicted blocks, page-locked on CUDA",
    )
    disk_cache_dir: str | None = Field(
        None, min_length=1, description="a local folder that keeps KV across restarts"
    )
    disk_cache_gib: float = Field(
        0,
        ge=0,
        allow_inf_nan=False,
        description="the most that its files take, for all the workers that share it",
    )
    max_model_len: int | None = Field(
        None, ge=2, description="context limit in tokens; by default the model's own"
    )
    max_batch_tokens: PositiveInt | None = Field(
        None,
        description="tokens per step, and so the prefill chunk; by default 4096, or 512 on CPU",
    )
    max_num_seqs: int | None = Field(
        None,
        ge=1,
        le=16384,
        description="sequences that run at once; by default 256, or 1024 on a large GPU",
    )
    gpu_memory_utilization: float | None = Field(
        None, gt=0, le=1, description="the part of a GPU that its workers fill; by default 0.9"
    )
    draft_model: str | None = Field(
        None,
        min_length=1,
        description="ngram, mtp, or where a small model, EAGLE-3, Medusa or ReDrafter is",
    )
    draft_tokens: int | None = Field(
        None, ge=1, le=16, description="drafts per step; by default as many as pay, up to 8"
    )
    draft_branches: int | None = Field(
        None,
        ge=1,
        le=8,
        description="most children of a draft; by default 1, or 2 for ngram and 3 for ReDrafter",
    )
    draft_kv_cache_tokens: PositiveInt | None = Field(
        None,
        description="KV capacity of each worker for the draft model; by default as for the target",
    )
    enable_lora: bool = Field(False, description="serve the adapters of lora_modules")
    lora_modules: dict[str, str] = Field(
        {}, description="adapters as NAME=PATH, each a PEFT folder or a hub name"
    )
    max_loras: PositiveInt | None = Field(
        None, description="adapters on a worker's device at once; by default all, up to 8"
    )
    max_lora_rank: PositiveInt | None = Field(
        None, description="refuse an adapter of a higher rank; by default any is served"
    )
    # A worker reads it for the token that ends a turn.
    chat_template: str | None = Field(
        None, min_length=1, description="a Jinja template, or its file, in place of the model's own"
    )
    random_weights: bool = Field(False, description="build the model from its config alone")
    drain_timeout_s: float = Field(
        30,
        ge=0,
        allow_inf_nan=False,
        description="how long a worker or an ingress that is told to stop may go on with its work",
    )

    @model_validator(mode="after")
    def _check_draft(self) -> Self:
        for name in ("draft_tokens", "draft_branches", "draft_kv_cache_tokens"):
            if getattr(self, name) and not self.draft_model:
                raise StartupError(f"{name} does nothing without draft_model")
        return self

    @field_validator("disk_cache_dir")
    @classmethod
    def _make_absolute(cls, folder: str | None) -> str | None:
        """A worker may start in another folder than the command did."""
        return folder and os.path.abspath(os.path.expanduser(folder))

    @model_validator(mode="after")
    def _check_disk(self) -> Self:
        if bool(self.disk_cache_dir) != bool(self.disk_cache_gib):
            raise StartupError("give both disk_cache_dir and disk_cache_gib, or neither")
        return self

    @model_validator(mode="after")
    def _check_adapters(self) -> Self:
        if self.lora_modules and not self.enable_lora:
            raise StartupError("lora_modules does nothing without enable_lora")
        for name, source in self.lora_modules.items():
            if not (name and source):
                raise StartupError(f"lora_modules has {name}={source}, and needs NAME=PATH")
        return self

    def notices(self, device: str) -> list[str]:
        """What the operator should know of settings that do nothing on this kind of device."""
        notices = self._memory_notices(device)
        if (self.enable_lora or self.max_loras or self.max_lora_rank) and not self.lora_modules:
            notices.append("No adapter is served: lora_modules names none, and none loads later.")
        return notices

    def _memory_notices(self, device: str) -> list[str]:
        if self.gpu_memory_utilization is None:
            return []
        if device == "cpu":
            return ["gpu_memory_utilization is ignored, since the workers run on CPUs."]
        if self.kv_cache_tokens:
            return [
                "gpu_memory_utilization does not size the KV cache, since kv_cache_tokens does."
            ]
        return []


class RankResources(BaseModel):
    """One rank's part of the machine that it runs on."""

    model_config = ConfigDict(frozen=True)

    threads: PositiveInt = 1
    memory: float = Field(1.0, gt=0, le=1)  # of its GPU's memory, or of the host's on CPU


class RankInfo(NamedTuple):
    """One rank's place in its worker."""

    rank: int = 0
    tp_size: int = 1
    folder: Path = Path()  # private to the ranks, which meet there


SINGLE_RANK = RankInfo()
