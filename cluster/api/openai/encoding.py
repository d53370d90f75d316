"""Encoding a long list of JSON an entry at a time."""

import msgspec

_encode = msgspec.json.Encoder().encode


def encoded(entry: object) -> msgspec.Raw:
    """As bytes it takes a fraction of the memory, and the list is then encoded by copying.

    One call for a million objects would hold the interpreter's lock, and so stop every stream.
    """
    return msgspec.Raw(_encode(entry))
