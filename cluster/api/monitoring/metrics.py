"""`/metrics`, in Prometheus's format.

An address speaks for all the ingresses behind it, as one vLLM server would, so their series add up
over addresses. The `baton_` series of a worker are the same at every address.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from statistics import fmean

from prometheus_client import Metric

from cluster.ingress.gateway import ClusterStatus
from cluster.routing.view import WorkerView
from cluster.telemetry.alerts import FAILED_UPDATE_PARTS, REFUSED_CONFIG_PARTS
from workers.protocol.messages import PoolStatus

Labels = dict[str, str]

# By their names in `WorkerStatus`.
_WORKER_GAUGES = {
    "queued_tokens": "Prompt tokens that the worker has yet to compute",
    "sequences": "Choices that the worker has yet to finish",
    "kv_usage": "The share of its fullest pool that is held or pinned, from 0 to 1",
    "open_transfers": "Transfers that it has been asked for, and has not ended",
    "disk_blocks": "Blocks that it could read from its disk tier, whoever wrote them",
    "quarantined_transfers": "Given-up transfers whose blocks a peer may still write to",
}
_WORKER_COUNTERS = {
    "prefilled_tokens": "Prompt tokens computed, recomputed ones included",
    "generated_tokens": "Tokens generated",
    "preemptions": "Requests that lost their blocks to make room",
    "kv_bytes_sent": "KV sent to other workers",
    "kv_bytes_received": "KV received from other workers",
    "disk_bytes_read": "KV read from its disk tier",
    "transfers_done": "Transfers that it sent whole",
    "transfers_stopped": "Transfers of its KV that were cancelled, were refused or failed",
    "drafts": "Times that a sequence was offered draft tokens",
    "draft_tokens": "Draft tokens verified",
    "accepted_draft_tokens": "Draft tokens accepted",
}
_VLLM_WORKER_COUNTERS = {
    "preemptions": "vllm:num_preemptions",
    "drafts": "vllm:spec_decode_num_drafts",
    "draft_tokens": "vllm:spec_decode_num_draft_tokens",
    "accepted_draft_tokens": "vllm:spec_decode_num_accepted_tokens",
}
_BLOCK_STATES = "free", "cached", "held", "pinned"
_BLOCKS_HELP = (
    "Each pool's blocks: free, cached (unused but reusable), pinned (the source of a transfer),"
    " or held (by a request, a transfer, a copy or quarantine)"
)
# With their names in `Counts`, and in `IngressStats.latencies`.
_INGRESS_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Tokens of prompts"),
    "vllm:generation_tokens": ("generated_tokens", "Tokens generated"),
    "vllm:prefix_cache_queries": ("prompt_tokens", "Prompt tokens looked for in the caches"),
    "vllm:prefix_cache_hits": ("cached_tokens", "Prompt tokens that no worker had to compute"),
    "baton_split_placements": ("split", "Placements on a prefill and a decode worker"),
    "baton_unsplit_placements": ("unsplit", "Placements on one worker"),
    "baton_loans": ("loans", "Placements that fetch a prefix from a peer"),
    "baton_recoveries": ("recoveries", "Requests that lost their worker"),
    "baton_handovers": ("handovers", "Requests moved off a draining worker"),
    "baton_migrations": ("migrations", "Streams that migrated to another worker with their KV"),
    "baton_pauses": ("pauses", "Requests paused for a client that was not reading"),
}
_ALERTS = {
    "update_failed": ("deployment", FAILED_UPDATE_PARTS, "1 if its dead replicas stay dead"),
    "config_refused": ("part", REFUSED_CONFIG_PARTS, "1 if earlier settings are still in force"),
}
_HISTOGRAMS = {
    "vllm:time_to_first_token_seconds": ("first_token", "From arrival to the first token"),
    "vllm:inter_token_latency_seconds": ("between_tokens", "Between two outputs of a choice"),
    "vllm:e2e_request_latency_seconds": ("whole", "From arrival to the last token"),
    "vllm:request_queue_time_seconds": ("queue", "A request's time in queues"),
    "vllm:request_prefill_time_seconds": ("prefill", "A request's time in prefill"),
    "vllm:request_decode_time_seconds": ("decode", "A request's time in decode"),
    "baton_request_transfer_time_seconds": ("transfer", "What the transfer added to the prefill"),
}


class MetricsCollector:
    """A Prometheus collector of one snapshot of the workers and ingresses."""

    def __init__(self, model: str, cluster_status: ClusterStatus) -> None:
        self._model = model
        self._workers = [(_labels(view), status) for view, status in cluster_status.workers]
        self._alerts = {(alert.kind, alert.part) for alert in cluster_status.alerts}
        listener = cluster_status.ingresses[0].listener
        self._ingresses = [
            ingress for ingress in cluster_status.ingresses if ingress.listener == listener
        ]
        self._is_first = (
            min(cluster_status.ingresses, key=lambda ingress: ingress.id).listener == listener
        )

    def collect(self) -> Iterator[Metric]:
        yield from self._load()
        yield from self._of_alerts()
        yield from self._of_ingresses()
        yield from self._of_workers()
        yield from self._of_workers_as_vllm()

    def _load(self) -> Iterator[Metric]:
        waiting = sum(ingress.waiting for ingress in self._ingresses)
        running = sum(ingress.running for ingress in self._ingresses)
        usages = [status.kv_usage for labels, status in self._workers if labels["role"] == "decode"]
        for name, text, value in (
            ("num_requests_waiting", "Requests with no token yet", waiting),
            ("num_requests_running", "Requests that have had a token", running),
            ("kv_cache_usage_perc", "The decode workers' mean KV use", fmean(usages or [1])),
        ):
            yield self._metric("gauge", f"vllm:{name}", text, [({}, value)])

    def _of_alerts(self) -> Iterator[Metric]:
        for kind, (label, parts, text) in _ALERTS.items():
            values = (({label: part}, int((kind, part) in self._alerts)) for part in parts)
            yield self._metric("gauge", f"baton_{kind}", text, values)

    def _of_ingresses(self) -> Iterator[Metric]:
        # Apart, since a sum would fall when one restarts, and be read as a restart of them all.
        all_stats = [({"ingress": ingress.id}, ingress.stats) for ingress in self._ingresses]
        for name, (field, text) in _INGRESS_COUNTERS.items():
            counts = ((labels, getattr(stats.counts, field)) for labels, stats in all_stats)
            yield self._metric("counter", name, text, counts)
        outcomes = (
            (labels | {"finished_reason": outcome}, count)
            for labels, stats in all_stats
            for outcome, count in stats.outcomes.items()
        )
        text = "Prompts that ended, even by an abort or an error"
        yield self._metric("counter", "vllm:request_success", text, outcomes)
        for name, (field, text) in _HISTOGRAMS.items():
            metric = Metric(name, text, "histogram")
            for labels, stats in all_stats:
                own, histogram = labels | {"model_name": self._model}, stats.latencies[field]
                bounds = *map(str, histogram.bounds), "+Inf"
                for bound, count in zip(bounds, accumulate(histogram.counts), strict=True):
                    metric.add_sample(f"{name}_bucket", own | {"le": bound}, count)
                metric.add_sample(f"{name}_count", own, sum(histogram.counts))
                metric.add_sample(f"{name}_sum", own, histogram.sum)
            yield metric

    def _of_workers(self) -> Iterator[Metric]:
        workers = self._workers
        for kind, fields in ("gauge", _WORKER_GAUGES), ("counter", _WORKER_COUNTERS):
            for field, text in fields.items():
                values = ((labels, getattr(status, field)) for labels, status in workers)
                yield self._metric(kind, f"baton_{field}", text, values)
        for name, field in ("kv_blocks", "pools"), ("host_blocks", "host_pools"):
            blocks = (
                (labels | {"pool": p.model, "window": _window_label(p), "state": state}, n)
                for labels, status in workers
                for p in getattr(status, field)
                for state in _BLOCK_STATES
                for n in [getattr(p, state)]
            )
            yield self._metric("gauge", f"baton_{name}", _BLOCKS_HELP, blocks)
        for field in "bytes", "seconds":
            links = (
                (labels | {"to": link.to, "path": link.path}, getattr(link, field))
                for labels, status in workers
                for link in status.links
            )
            text = f"The {field} of its writes to one peer"
            yield self._metric("counter", f"baton_link_{field}", text, links)

    def _of_workers_as_vllm(self) -> Iterator[Metric]:
        # Dashboards add these up, so only one address gives them.
        workers = self._workers if self._is_first else []
        for field, name in _VLLM_WORKER_COUNTERS.items():
            values = ((labels, getattr(status, field)) for labels, status in workers)
            yield self._metric("counter", name, _WORKER_COUNTERS[field], values)
        by_position = (
            (labels | {"position": str(position)}, count)
            for labels, status in workers
            for position, count in enumerate(status.accepted_by_position)
        )
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        text = "Draft tokens accepted at each position, counted from 0"
        yield self._metric("counter", name, text, by_position)

    def _metric(
        self, kind: str, name: str, text: str, values: Iterable[tuple[Labels, float]]
    ) -> Metric:
        metric, suffix = Metric(name, text, kind), "_total" if kind == "counter" else ""
        for labels, value in values:
            metric.add_sample(name + suffix, labels | {"model_name": self._model}, value)
        return metric


def _labels(view: WorkerView) -> Labels:
    return {"worker": view.address.name, "role": view.role}


def _window_label(pool: PoolStatus) -> str:
    return "recurrent" if pool.recurrent else str(pool.window or "full")
