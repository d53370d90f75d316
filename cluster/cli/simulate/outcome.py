"""The latencies and the cache hit of one replayed request."""

from dataclasses import dataclass

from cluster.cli.common.trace import TraceRow
from workers.protocol.requests import Output


@dataclass(eq=False, slots=True)
class Outcome:
    """One request's figures, as its client would measure them."""

    row: TraceRow
    arrival_s: float
    cached_tokens: int = 0
    is_split: bool = False
    ttft_s: float = 0.0
    longest_gap_s: float = 0.0
    last_token_s: float = 0.0

    @property
    def tbt_s(self) -> float:
        """The mean time between its tokens, or 0 if it has only one."""
        gaps = self.row.output_tokens - 1
        return (self.last_token_s - self.arrival_s - self.ttft_s) / gaps if gaps else 0.0

    def on_output(self, output: Output, now_s: float) -> None:
        if (stats := output.start) and not self.last_token_s:  # a stream that migrates starts again
            self.ttft_s = now_s - self.arrival_s
            self.cached_tokens = stats.cached_tokens
            self.is_split = stats.prefilled_on is not None
        else:
            # Several tokens in one output stand for as many equal steps.
            gap_s = (now_s - self.last_token_s) / len(output.samples)
            self.longest_gap_s = max(self.longest_gap_s, gap_s)
        self.last_token_s = now_s
