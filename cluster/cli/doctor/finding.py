"""What a check reports."""

from typing import Literal

from msgspec import Struct

# A `note` is no fault, a `warn` costs speed, and a `fail` would stop Baton from serving.
Level = Literal["ok", "note", "warn", "fail"]


class Finding(Struct, frozen=True):
    """One result of a check, with what to do about it."""

    level: Level
    subject: str
    text: str
    remedy: str = ""
