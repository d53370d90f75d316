"""`/metrics`, in Prometheus's format.

The `vllm:` series mean what they do in vLLM, with an ingress in place of one server, so they add up
over ingresses. A series with a `worker` label is the same at every ingress.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from prometheus_client import Metric

from cluster.routing.view import WorkerView
from workers.protocol import WorkerStatus

# By their names in `WorkerStatus`.
_GAUGES = {
    "queued_tokens": "Prompt tokens that the worker has yet to compute",
    "sequences": "Choices that the worker has yet to finish",
    "kv_usage": "The share of its fullest pool that is held or pinned, from 0 to 1",
}
_COUNTERS = {
    "prefilled_tokens": "Prompt tokens computed",
    "generated_tokens": "Tokens generated",
    "preemptions": "Requests that lost their blocks to make room",
    "kv_bytes_sent": "KV sent to other workers",
    "kv_bytes_received": "KV received from other workers",
    "draft_tokens": "Drafts verified",
    "accepted_draft_tokens": "Drafts accepted",
}
_BLOCK_STATES = "free", "cached", "held", "pinned"


@dataclass(frozen=True)
class Metrics:
    """A collector of what was true at one moment."""

    model: str
    waiting_requests: int
    running_requests: int
    workers: list[tuple[WorkerView, WorkerStatus]]

    def collect(self) -> Iterator[Metric]:
        usages = [status.kv_usage for view, status in self.workers if view.role == "decode"]
        for name, text, value in (
            ("num_requests_waiting", "Requests with no token yet", self.waiting_requests),
            ("num_requests_running", "Requests that have had a token", self.running_requests),
            ("kv_cache_usage_perc", "The decode workers' mean KV use", fmean(usages or [1])),
        ):
            metric = Metric(f"vllm:{name}", text, "gauge")
            metric.add_sample(metric.name, {"model_name": self.model}, value)
            yield metric
        for kind, suffix, fields in ("gauge", "", _GAUGES), ("counter", "_total", _COUNTERS):
            for field, text in fields.items():
                metric = Metric(f"baton_{field}", text, kind)
                for view, status in self.workers:
                    value = getattr(status, field)
                    metric.add_sample(metric.name + suffix, self._labels(view), value)
                yield metric
        yield self._blocks()

    def _blocks(self) -> Metric:
        metric = Metric("baton_kv_blocks", "The blocks of each pool, by state", "gauge")
        for view, status in self.workers:
            for pool in status.pools:
                labels = self._labels(view) | {
                    "pool": pool.model,
                    "window": str(pool.window or "full"),
                }
                for state in _BLOCK_STATES:
                    metric.add_sample(metric.name, labels | {"state": state}, getattr(pool, state))
        return metric

    def _labels(self, view: WorkerView) -> dict[str, str]:
        return {"model_name": self.model, "worker": view.address.name, "role": view.role}
