"""Tokens known, and in each model's cache a table of the tokens computed."""

from dataclasses import dataclass, field

from kvtransfer.prompt import Prompt
from workers.core.cache.block_table import BlockTable
from workers.protocol.capacity import TARGET
from workers.protocol.hashing import extend_hashes


@dataclass(slots=True, eq=False)
class Sequence:
    tokens: list[int]
    prompt_tokens: int
    prompt: Prompt
    most_computed: int  # it ends before it needs more tokens than this in the cache
    choice: int = 0
    hashes: list[bytes] = field(default_factory=list)
    draft_hashes: list[bytes] = field(default_factory=list)  # where they differ from the target's
    tables: dict[str, BlockTable] = field(default_factory=dict)  # the draft's is optional
    slot: int | None = None  # from its first draw until it loses its tables
    latest_draw: int = -1  # a position
    steps_in_flight: int = 0
    finished: bool = False

    @property
    def length(self) -> int:
        """Tokens known, and the one that a step in flight is sampling."""
        known = len(self.tokens)
        return known + (self.latest_draw == known)

    def current_hashes(self, block_size: int) -> list[bytes]:
        if len(self.tokens) // block_size > len(self.hashes):
            extend_hashes(self.hashes, self.prompt, self.tokens, block_size)
        return self.hashes

    def commit(self, computed: int) -> None:
        table = self.tables[TARGET]
        table.commit(computed, self.current_hashes(table.block_size))

    def share_cache(self, parent: "Sequence") -> None:
        """Go on from all that the parent has computed, which must be a prefix of this one."""
        self.tables = {model: table.fork() for model, table in parent.tables.items()}
        self.hashes = self.hashes or list(parent.hashes)

    def release(self) -> None:
        for table in self.tables.values():
            table.release()
        self.tables = {}
