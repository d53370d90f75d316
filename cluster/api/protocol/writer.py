"""The half of an adapter that turns a generation's events into its API's bytes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from cluster.api.protocol.errors import ApiError
from cluster.api.protocol.events import ChoiceDelta, Usage
from cluster.telemetry.timeline import Timeline


class ResponseWriter(ABC):
    """Encodes the answer to one request, whole or as server-sent events.

    Large parts are encoded on a thread, though never two at once.
    """

    id: str  # of the answer, which also names the request in `/status` and in traces
    streams_usage: bool  # whether `stream_delta` needs the usage so far, which costs time

    @abstractmethod
    def whole(
        self, choices: list[ChoiceDelta], usage: Usage, timelines: list[Timeline]
    ) -> Iterator[bytes]:
        """Encode the answer lazily and in pieces, so that a large one is never all in memory."""

    @abstractmethod
    def stream_delta(self, delta: ChoiceDelta, usage: Usage | None) -> bytes: ...

    @abstractmethod
    def stream_end(self, usage: Usage, timelines: list[Timeline]) -> bytes: ...

    @abstractmethod
    def stream_error(self, error: ApiError) -> bytes:
        """End a stream that has failed after its first delta."""

    @abstractmethod
    def size_of(self, delta: ChoiceDelta) -> int:
        """Estimate the work of encoding the delta, in JSON objects."""
