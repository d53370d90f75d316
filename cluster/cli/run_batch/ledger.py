"""The lines of a job, and which of them have rows."""

import hashlib
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from cluster.cli.run_batch.input_file import BatchRequest, Line, Problem

ROW_ID_PREFIX = "batch_req_"
_ROW_ID = re.compile(ROW_ID_PREFIX + r"([0-9a-f]{32})(?:_([1-9][0-9]{0,17}))?")

# A user's strings are kept as JSON, since they may hold what UTF-8 cannot.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA temp_store = FILE;
CREATE TABLE lines (
    number INTEGER PRIMARY KEY, digest BLOB, copy INTEGER, custom_id TEXT, UNIQUE (digest, copy)
);
CREATE TABLE requests (
    number INTEGER PRIMARY KEY, custom_id TEXT UNIQUE, route TEXT, model TEXT, prefix_key BLOB,
    body BLOB
);
CREATE TABLE problems (number INTEGER PRIMARY KEY, code TEXT, message TEXT);
CREATE TABLE written (number INTEGER PRIMARY KEY, offset INTEGER);
"""
_HAS_NO_ROW = "number NOT IN (SELECT number FROM written)"


class Entry(NamedTuple):
    """What a row says of its line."""

    number: int
    row_id: str
    custom_id: str | None


class Ledger:
    """Holds a job in a temporary database on disk, so that memory does not grow with the file.

    The database has no name, and goes with the process. A later run rebuilds it from the two files:
    a row's id is a hash of its line, which tells both what is done and whether the input changed.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)
        self.lines = self.rows = 0

    def close(self) -> None:
        self._database.close()

    def add_lines(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self._add(self._unless_duplicate(line))
            self.lines += 1

    def number_of(self, row_id: str) -> int | None:
        """The line that a row with this id answers, if the input has it."""
        if not (match := _ROW_ID.fullmatch(row_id)):
            return None
        query = "SELECT number FROM lines WHERE digest = ? AND copy = ?"
        return self._integer(query, bytes.fromhex(match[1]), int(match[2] or 0))

    def has_row(self, number: int) -> bool:
        return self._integer("SELECT 1 FROM written WHERE number = ?", number) is not None

    def add_row(self, number: int, offset: int) -> None:
        self._database.execute("INSERT INTO written VALUES (?, ?)", (number, offset))
        self.rows += 1

    def row_offsets(self) -> Iterator[int]:
        """Where each row starts in the output, in the order of the input."""
        for (offset,) in self._database.execute("SELECT offset FROM written ORDER BY number"):
            yield offset

    def pending_problems(self) -> Iterator[tuple[Entry, Problem]]:
        query = f"SELECT number, code, message FROM problems WHERE {_HAS_NO_ROW} ORDER BY number"
        for number, code, message in self._database.execute(query):
            yield self._entry(number), Problem(code, f"line {number}: {message}")

    def has_pending_requests(self) -> bool:
        return self._integer(f"SELECT 1 FROM requests WHERE {_HAS_NO_ROW} LIMIT 1") is not None

    def pending_requests(self) -> Iterator[tuple[Entry, BatchRequest]]:
        """The requests that have no row, with those that share a prefix together."""
        order = f"SELECT number FROM requests WHERE {_HAS_NO_ROW} ORDER BY prefix_key, number"
        query = "SELECT route, body, model, prefix_key FROM requests WHERE number = ?"
        for (number,) in self._database.execute(order):
            route, body, model, key = self._database.execute(query, (number,)).fetchone()
            yield self._entry(number), BatchRequest(route, body, json.loads(model), key)

    def names_model(self, model: str | None, number: int | None = None) -> bool:
        """True if any request, or the one on line `number`, has this `model` in its body."""
        query = "SELECT 1 FROM requests WHERE model = ?"
        if number is None:
            return self._integer(f"{query} LIMIT 1", json.dumps(model)) is not None
        return self._integer(f"{query} AND number = ?", json.dumps(model), number) is not None

    def _unless_duplicate(self, line: Line) -> Line:
        query = "SELECT number FROM requests WHERE custom_id = ?"
        if isinstance(line.content, BatchRequest) and (
            first := self._integer(query, json.dumps(line.custom_id))
        ):
            problem = Problem("duplicate_custom_id", f"line {first} has the same custom_id")
            return replace(line, content=problem)
        return line

    def _add(self, line: Line) -> None:
        execute, content = self._database.execute, line.content
        custom_id = json.dumps(line.custom_id)
        hashed = hashlib.blake2b(line.text.encode(errors="surrogateescape"), digest_size=16)
        if isinstance(content, Problem):
            hashed.update(content.code.encode())  # a duplicate's row must not pass for an answer
            problem = line.number, content.code, content.message
            execute("INSERT INTO problems VALUES (?, ?, ?)", problem)
        else:
            request = content.route, json.dumps(content.model), content.prefix_key, content.body
            execute(
                "INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?)", (line.number, custom_id, *request)
            )
        digest = hashed.digest()
        last_copy = self._integer("SELECT max(copy) FROM lines WHERE digest = ?", digest)
        copy = 0 if last_copy is None else last_copy + 1
        execute("INSERT INTO lines VALUES (?, ?, ?, ?)", (line.number, digest, copy, custom_id))

    def _entry(self, number: int) -> Entry:
        query = "SELECT digest, copy, custom_id FROM lines WHERE number = ?"
        digest, copy, custom_id = self._database.execute(query, (number,)).fetchone()
        row_id = ROW_ID_PREFIX + digest.hex() + (f"_{copy}" if copy else "")
        return Entry(number, row_id, json.loads(custom_id))

    def _integer(self, query: str, *values: object) -> int | None:
        found = self._database.execute(query, values).fetchone()
        return found[0] if found else None
