"""Reads a batch file. Each line that is not blank becomes a request, or a reason to send none."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from cluster.api.protocol.bounded_json import json_object
from cluster.cli.run_batch.prefix_order import prefix_key

MAX_LINE_CHARACTERS = 16 << 20  # a server takes no larger body
ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/score"


@dataclass(frozen=True)
class BatchRequest:
    """What a good line asks the server."""

    route: str
    body: bytes
    model: str | None
    prefix_key: bytes


@dataclass(frozen=True)
class Problem:
    """Why a line has no answer: the `error` of its row."""

    code: str
    message: str


@dataclass(frozen=True)
class Line:
    """A line of the input. `text` is the same however the file marks its start and its lines."""

    number: int
    text: str
    custom_id: str | None
    content: BatchRequest | Problem


class _BadLine(Exception):
    """Ends the parsing of a line. Its arguments are those of a `Problem`."""


def read_lines(file: TextIO) -> Iterator[Line]:
    """Parse a file that was opened with `errors="surrogateescape"`, a line at a time."""
    number = 0
    while text := file.readline(MAX_LINE_CHARACTERS + 1):
        number += 1
        if len(text) > MAX_LINE_CHARACTERS and not text.endswith("\n"):
            _skip_rest_of_line(file)
            message = f"it has over {MAX_LINE_CHARACTERS:,} characters"
            yield Line(number, text, None, Problem("line_too_long", message))
        # Files that were joined by `cat` have a byte-order mark at each seam.
        elif text := text.removeprefix("\ufeff").strip():
            yield _parse(number, text)


def _skip_rest_of_line(file: TextIO) -> None:
    while (part := file.readline(1 << 20)) and not part.endswith("\n"):
        pass


def _parse(number: int, text: str) -> Line:
    custom_id = None
    try:
        fields = _fields(text)
        custom_id = _custom_id(fields)
        return Line(number, text, custom_id, _request(fields))
    except _BadLine as bad:
        return Line(number, text, custom_id, Problem(*bad.args))


def _fields(text: str) -> dict[str, Any]:
    try:
        text.encode()
        return json_object(text)
    except UnicodeError:
        raise _BadLine("invalid_encoding", "it is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        message = f"it is not a whole JSON object ({error.msg}: column {error.colno})"
        raise _BadLine("invalid_json_line", message) from None
    except ValueError as error:
        raise _BadLine("invalid_json_line", str(error)) from None


def _custom_id(fields: dict[str, Any]) -> str:
    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, str) or not custom_id:
        raise _BadLine("invalid_custom_id", "it needs a custom_id that is a string, and not empty")
    return custom_id


def _request(fields: dict[str, Any]) -> BatchRequest:
    route, body = fields.get("url"), fields.get("body")
    if fields.get("method") not in ("POST", "post", None):
        raise _BadLine("invalid_method", "its method must be POST")
    if not isinstance(route, str) or route not in ROUTES:
        raise _BadLine("invalid_url", f"its url must be one of {', '.join(ROUTES)}")
    if not isinstance(body, dict):
        raise _BadLine("invalid_body", "it needs a body that is a JSON object")
    if body.get("stream"):
        raise _BadLine("invalid_body", "a batch cannot stream: drop `stream` from its body")
    # A lone surrogate, which UTF-8 lacks, goes back to being JSON's escape for it.
    encoded = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(
        errors="backslashreplace"
    )
    model = body.get("model")
    return BatchRequest(route, encoded, model if isinstance(model, str) else None, prefix_key(body))
