"""The record of one prompt's way through the cluster. It holds none of its text."""

from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

# `prefill` runs from a prompt's first chunk to its last, or until it stops or loses its worker.
# `transfer` lasts until the prefill worker sees its writes end, which can be a step late.
# `queue` is all that is not these or `decode`: tokenizing, waiting, fetching and recovering.
Stage = Literal["queue", "prefill", "transfer", "decode"]
Outcome = Literal["stop", "length", "abort", "error"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class StageSpan(Struct):
    """A stretch of time that a request spent in one stage, on one worker."""

    stage: Stage
    worker: str | None
    seconds: float


class Timeline(Struct):
    """One prompt's token counts and spans, as `timings` and `/status` show them."""

    id: str
    label: str | None  # the client's name for it
    began_at: float  # in Unix time
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    outcome: Outcome | None = None
    recoveries: int = 0
    spans: list[StageSpan] = []  # end to end

    def seconds_in(self, stage: Stage) -> float:
        return sum(span.seconds for span in self.spans if span.stage == stage)

    def to_json(self) -> dict[str, Any]:
        last_worker = {span.stage: span.worker for span in self.spans}
        return {
            **msgspec.to_builtins(self),
            "prefill_worker": last_worker.get("prefill"),
            "decode_worker": last_worker.get("decode"),
            **{f"{stage}_s": self.seconds_in(stage) for stage in STAGES},
        }
