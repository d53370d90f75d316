"""Which workers can serve the LoRA adapter that a request's `model` names."""

from cluster.api.protocol.errors import ApiError
from workers.protocol.messages import WorkerInfo


class AdapterMissing(ApiError):
    """No decode worker has the adapter with this digest, though an update may bring one."""

    def __init__(self, adapter: str) -> None:
        super().__init__(
            "model",
            "no decode worker has this adapter as the ingress read it. If its files have changed"
            " since the start, restart the server",
            status=503,
        )
        self.adapter = adapter


def workers_with(adapter: str, decoders: list[WorkerInfo]) -> list[WorkerInfo]:
    """Those that have read the same contents as this ingress did."""
    if workers := [worker for worker in decoders if worker.capacity.has_adapter(adapter)]:
        return workers
    raise AdapterMissing(adapter)
