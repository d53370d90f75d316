"""The load to send. Each field is a flag of `baton bench`."""

import secrets
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, Json, model_validator

from cluster.cli.bench.report import DEFAULT_TARGETS
from cluster.cli.common.flags import flag_of
from cluster.ingress.planner import Targets

CONCURRENCY, REQUESTS, VOCAB_SIZE = 8, 32, 30_000

PromptForm = Literal["tokens", "text", "chat"]

_TRACE_ONLY = {"speed", "prompt_scale", "output_scale", "max_prompt_tokens"}
_NOT_WITH_TRACE = {"rate", "turns", "think_s", "prompt_tokens", "shared_tokens", "output_tokens"}
_OUR_FIELDS = {"model", "prompt", "messages", "stream", "n"}


class Settings(BaseModel):
    """The flags of `baton bench` that describe the load."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str | None = Field(None, min_length=1, description="by default, the server's only one")
    concurrency: int | None = Field(
        None,
        ge=1,
        le=100_000,
        description=f"requests kept open (default: {CONCURRENCY}); with --rate or --trace, a limit",
    )
    rate: float | None = Field(None, ge=1e-6, description="Poisson arrivals, this many a second")
    requests: int | None = Field(
        None,
        ge=1,
        le=10**9,
        description=f"how many to send (default: {REQUESTS}, or all of --trace or --duration-s)",
    )
    duration_s: float | None = Field(None, gt=0, description="start nothing after this long")
    prompts: PromptForm = Field("tokens", description="send token ids, text, or chat messages")
    prompt_tokens: int = Field(256, ge=1, description="of each prompt's own, or each turn's")
    shared_tokens: int = Field(0, ge=0, description="of a prefix before every prompt")
    output_tokens: int = Field(64, ge=1, description="of each answer")
    vocab_size: int = Field(
        VOCAB_SIZE, ge=128, le=2**31, description="token ids run from 100 to below this"
    )
    turns: int = Field(
        1,
        ge=1,
        le=10_000,
        description="requests in each conversation, which outlasts --duration-s but ends at a"
        " failure; each prompt is the last, its answer and --prompt-tokens more",
    )
    think_s: float = Field(0, ge=0, description="pause between an answer and the next turn")
    speed: float = Field(1, ge=1e-6, description="how many times as fast a trace's requests arrive")
    prompt_scale: float = Field(1, gt=0, le=1000, description="multiplies a trace's prompts")
    output_scale: float = Field(1, gt=0, le=1000, description="multiplies a trace's answers")
    max_prompt_tokens: int | None = Field(
        None, ge=1, description="cut a trace's prompts to this, after scaling"
    )
    fields: Json[dict[str, Any]] | None = Field(
        None, description="a JSON object of more request fields; a null leaves one out"
    )
    seed: int | None = Field(None, ge=0, description="for prompts and arrivals; by default, fresh")
    ttft_target_s: float = Field(
        DEFAULT_TARGETS.ttft_s, gt=0, description="target for the time to first token"
    )
    tbt_target_s: float = Field(
        DEFAULT_TARGETS.tbt_s, gt=0, description="target for a request's mean time between tokens"
    )
    timeout_s: float = Field(600, gt=0, le=1e6, description="silence after which a request fails")
    trace: str | None = Field(
        None, min_length=1, description="replay this file: Mooncake's JSON lines, or Azure's CSV"
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = self.model_fields_set
        if self.trace and (names := given & _NOT_WITH_TRACE):
            raise ValueError(f"--trace has its own times and lengths: drop {flag_of(min(names))}")
        if not self.trace and (names := given & _TRACE_ONLY):
            raise ValueError(f"{flag_of(min(names))} needs a --trace")
        if self.think_s and self.turns == 1:
            raise ValueError("--think-s needs --turns of 2 or more")
        if "vocab_size" in given and self.prompts != "tokens":
            raise ValueError(f"--vocab-size does nothing with --prompts {self.prompts}")
        if names := _OUR_FIELDS.intersection(self.fields or ()):
            raise ValueError(f"--fields cannot set {min(names)}")
        return self

    def with_defaults(self) -> Self:
        """Fill in the seed and the defaults that depend on other flags, for the report."""
        is_timed, is_bounded = self.rate or self.trace, self.duration_s or self.trace
        defaults = {
            "concurrency": self.concurrency or (None if is_timed else CONCURRENCY),
            "requests": self.requests or (None if is_bounded else REQUESTS),
            "seed": secrets.randbits(32) if self.seed is None else self.seed,
        }
        return self.model_copy(update=defaults)

    @property
    def targets(self) -> Targets:
        return Targets(self.ttft_target_s, self.tbt_target_s)

    def describe(self) -> str:
        unit = "requests" if self.turns == 1 else f"conversations of {self.turns} turns"
        limit = f", at most {self.concurrency} at once" if self.concurrency else ""
        if self.trace:
            load = f"a trace at {self.speed:g} times its speed{limit}"
        elif self.rate:
            load = f"{self.rate:g} {unit} a second{limit}"
        else:
            load = f"{self.concurrency} {unit} at once"
        return f"Load: {load}. Prompts: {self.prompts}. Seed: {self.seed}."
