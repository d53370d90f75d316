"""One transport for all of a worker's ranks, whatever the number of ranks at the other end.

Each rank keeps a slice of every block: its heads. A write becomes a part for each pair of ranks
whose slices overlap, and it ends only when every part has.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import msgspec
from msgspec import Struct

from kvtransfer.layout import Slice, Slices
from kvtransfer.messages import Address
from kvtransfer.transport import (
    AgentReplaced,
    Transport,
    TransportEvent,
    Write,
    WriteEnded,
    WriteId,
)


class _Rank(Struct, array_like=True):
    """How to reach one rank of a receiver, and the slice of each pool's blocks that it keeps."""

    agent_metadata: bytes
    slices: Slices


_decode_ranks = msgspec.msgpack.Decoder(list[_Rank]).decode


class SlicedTransport:
    """The `Transport` of a whole worker, which splits each write among its ranks' transports.

    Each rank's events must go to `on_event`, on the thread that makes the other calls.
    """

    def __init__(
        self,
        transports: Sequence[Transport],
        slices: Sequence[Slices],
        report: Callable[[TransportEvent], None],
    ) -> None:
        self._transports, self._slices, self._report = transports, slices, report
        self._parts: dict[WriteId, list[WriteEnded | None]] = {}
        self._new_metadata: dict[int, bytes] = {}
        self.agent_metadata = self._encode_metadata(
            [transport.agent_metadata for transport in transports]
        )

    def write(self, write: Write) -> None:
        parts = list(_parts(write, self._slices))
        self._parts[write.id] = [None] * len(parts)
        for number, (rank, part) in enumerate(parts):
            self._transports[rank].write(replace(part, id=write.id._replace(part=number)))

    def forget(self, peer: Address) -> None:
        for transport in self._transports:
            transport.forget(peer)

    def replace_agent(self) -> None:
        for transport in self._transports:
            transport.replace_agent()

    def close(self) -> None:
        for transport in self._transports:
            transport.close()

    def on_event(self, rank: int, event: TransportEvent) -> None:
        match event:
            case WriteEnded():
                write_id = event.id._replace(part=0)
                parts = self._parts[write_id]
                parts[event.id.part] = event
                ended = [part for part in parts if part is not None]
                if len(ended) == len(parts):
                    del self._parts[write_id]
                    self._report(_merge_parts(write_id, ended))
            case AgentReplaced():
                self._new_metadata[rank] = event.agent_metadata
                tp_size = len(self._transports)
                if len(self._new_metadata) == tp_size:
                    metadata = [self._new_metadata.pop(each) for each in range(tp_size)]
                    self.agent_metadata = self._encode_metadata(metadata)
                    self._report(AgentReplaced(self.agent_metadata))
            case _:
                self._report(event)

    def _encode_metadata(self, metadata: list[bytes]) -> bytes:
        return msgspec.msgpack.encode(list(map(_Rank, metadata, self._slices)))


def _parts(write: Write, ours: Sequence[Slices]) -> Iterator[tuple[int, Write]]:
    """Split a write into its parts, and yield each with the sending rank that makes it."""
    for to_rank, theirs in enumerate(_decode_ranks(write.agent_metadata)):
        by_sender: dict[int, Slices] = {}
        for pool in [pool for pool in write.sources if pool in theirs.slices]:
            holders: dict[Slice, list[int]] = {}
            for rank, own in enumerate(ours):
                if pool in own and (common := own[pool].overlap(theirs.slices[pool])):
                    holders.setdefault(common, []).append(rank)
            # With fewer heads than ranks, several have the same bytes, and share the receivers.
            for common, ranks in holders.items():
                by_sender.setdefault(ranks[to_rank % len(ranks)], {})[pool] = common
        for rank, slices in by_sender.items():
            sources = {pool: write.sources[pool] for pool in slices}
            destinations = {pool: write.destinations[pool] for pool in slices}
            part = Write(
                write.id,
                write.receiver,
                theirs.agent_metadata,
                sources,
                destinations,
                slices,
                to_rank,
            )
            yield rank, part


def _merge_parts(id: WriteId, parts: list[WriteEnded]) -> WriteEnded:
    slowest = max(parts, key=lambda part: part.seconds)
    error = next((part.error for part in parts if part.error is not None), None)
    size = sum(part.bytes_written for part in parts) if error is None else 0
    may_still_arrive = any(part.may_still_arrive for part in parts)
    return WriteEnded(id, size, error, may_still_arrive, slowest.seconds, slowest.path)
