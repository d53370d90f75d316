"""What an engine and a call's grammar process tell each other, as length-prefixed MessagePack."""

import struct

import msgspec
from msgspec import Struct

LENGTH = struct.Struct("<I")


class Compile(Struct):
    """The first message to a grammar process: what to compile. It has no reply of its own."""

    grammar: str
    allowed_tokens: bytes  # as in `SamplingParams`
    bad_words: tuple[tuple[int, ...], ...]


class Query(Struct, array_like=True):
    """Asks for the mask that follows a sequence's output, and then the `unseen` tokens."""

    sequence: int
    new_tokens: list[int]  # of its output, since its last query
    unseen: list[int]  # tokens to suppose after the output, such as drafts


class Queries(Struct, array_like=True):
    """A batch of queries, which gets one `Reply`."""

    queries: list[Query]
    ended: list[int]  # sequences that will not be asked about again


class Reply(Struct, array_like=True):
    """The masks for one batch of queries, or the error that ends the call.

    A mask is empty if its unseen tokens break or end the grammar, and None if they made the matcher
    fail.
    """

    masks: list[bytes | None] = []
    cpu_s: float = 0.0  # without the compile
    error: str = ""  # which is final for the whole call


def frame(message: Struct) -> bytes:
    data = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(data)) + data
