"""A step, as the scheduler hands it to the runner, and what comes back."""

from collections import abc
from typing import NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from kvtransfer.blocks import blocks_for
from kvtransfer.layout import PoolId
from workers.core.cache.block_table import BlockCopy, Pages
from workers.core.scheduler.tree import Tree
from workers.protocol.requests import Sample, SamplingParams

NO_DRAFTS = Tree(())


class Guide(Protocol):
    """Knows which tokens one sequence's grammar allows."""

    @property
    def is_quick(self) -> bool:
        """Whether a step may ask for masks that were not prepared. False after a late one."""

    @property
    def error(self) -> str:
        """Why it cannot go on. It is then never quick or prepared."""

    def prepare(self) -> bool:
        """Start on the mask that follows the known tokens, and say whether that is ready."""

    def request_mask(self, unseen: list[int]) -> abc.Callable[[], bytes | None]:
        """Start on a bit for each token that may follow the known ones and these.

        The result waits briefly. Its mask is empty if no token can follow, and None if it is late.
        """

    def close(self) -> None:
        """Its sequence has ended."""


# Those that are made for every sequence in every step are structs, which are built in C.
class SampleRequest(Struct, gc=False):
    """Sample the token at `position`, and one after each draft. The logits decide all else."""

    params: SamplingParams
    choice: int
    position: int
    prompt_tokens: int
    history: abc.Sequence[int]  # the tokens known so far; left empty unless `params` read them
    banned: frozenset[int] = frozenset()
    banned_before: int = 0  # a position
    slot: int = 0  # where the device keeps what one step of this sequence leaves to the next
    drafts: Tree = NO_DRAFTS  # the chunk's last tokens
    previous_row: int = 0  # which of the samples of the slot's last draw was the last one kept
    unseen: tuple[int, ...] = ()  # the tokens after `history`, as indices into a device's tensor
    guide: Guide | None = None
    mask: bytes = b""  # the guide's, once the unseen tokens have reached the host
    is_void: bool = False  # a mask was late, so the samples are dropped and it is drawn again

    def ahead(self, tokens: int, unseen: tuple[int, ...]) -> "SampleRequest":
        return replace(self, position=self.position + tokens, unseen=unseen)


class SampleResult(Struct, gc=False):
    samples: list[Sample]  # after the last known token, and then after each draft
    drafts: abc.Sequence[int] = ()


class TopKRequest(NamedTuple):
    """Find the `width` best next tokens, under the biases and penalties of `draw`."""

    draw: SampleRequest
    width: int


class Candidate(NamedTuple):
    score: float
    sample: Sample


class LabelLogprobs(NamedTuple):
    """After each of these rows of the chunk, give a sample whose alternatives are the labels."""

    rows: list[int]
    labels: list[int]


class PromptLogprobs(NamedTuple):
    """Give a sample of each of these tokens, which follow the chunk's last rows one for one."""

    tokens: list[int]
    alternatives: int


LogitsRequest = SampleRequest | TopKRequest | LabelLogprobs | PromptLogprobs
Result = SampleResult | list[Candidate] | list[Sample]  # the last for either of the last two


class Chunk(Struct, eq=False, gc=False):
    """Consecutive places in one sequence's cache, for one model."""

    start: int
    end: int
    # The first of them. The device has the rest: the slot's last draw, or a model's drafts.
    tokens: list[int]
    pages: dict[PoolId, Pages]  # only to be read: a stream's chunks share them
    copies: abc.Sequence[BlockCopy] = ()
    tree: Tree | None = None  # the shape of its last tokens, unless each follows the one before
    reading: LogitsRequest | None = None  # what to make of its logits; only the target's are read
    serves: "Chunk | None" = None  # for a draft's chunk, the target's that it works with
    unread: int = 0  # leading rows that are only for the cache, so their states may be anything

    @property
    def drafts(self) -> int:
        return len(self.reading.drafts) if isinstance(self.reading, SampleRequest) else 0

    @property
    def rows_before_reading(self) -> int:
        rows = self.end - self.start
        if isinstance(self.reading, LabelLogprobs):
            return min(self.reading.rows, default=rows)
        if isinstance(self.reading, PromptLogprobs):
            return rows - len(self.reading.tokens)
        return rows - 1 - self.drafts if self.reading else rows

    def part(self, start: int, end: int, block_size: int) -> "Chunk":
        """For attention alone: some of its rows, and just the pages that they see."""
        pages, last = {}, blocks_for(end, block_size)
        for pool, (first, blocks) in self.pages.items():
            visible = pool.spec.first_needed_block(start, block_size)
            pages[pool] = Pages(visible, blocks[visible - first : last - first])
        return Chunk(start, end, [], pages)


Step = dict[str, list[Chunk]]  # for each model that has any
StepResult = list[Result]  # for each chunk that has a reading, in order
