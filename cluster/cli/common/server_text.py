"""What a server says, made fit for one line of a terminal."""

import json

MAX_CHARACTERS = 300


def printable(text: str) -> str:
    """Shorten text to one line, and spell out control characters, which a terminal would obey."""
    line = " ".join(text.split())
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line[:MAX_CHARACTERS])
    return f"{shown}..." if len(line) > MAX_CHARACTERS else shown


def error_message(body: bytes) -> str:
    """The message of an error in OpenAI's form or a near one, and otherwise the whole body."""
    text = body.decode(errors="replace")
    try:
        inner = json.loads(text)
    except (ValueError, RecursionError):
        return printable(text)
    for key in "error", "detail", "message":
        if isinstance(inner, dict):
            inner = inner.get(key, inner)
    return printable(inner if isinstance(inner, str) else text)
