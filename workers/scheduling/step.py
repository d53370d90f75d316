"""A step, as the scheduler hands it to the runner."""

from dataclasses import dataclass, field

from kvtransfer.layout import PoolId
from workers.cache.geometry import blocks_for, first_visible_block
from workers.cache.table import BlockCopy, Pages
from workers.request import Sample, SamplingParams
from workers.scheduling.tree import Tree


@dataclass(slots=True)
class Draw:
    """All that decides a sampled token, besides the logits."""

    params: SamplingParams
    choice: int
    position: int
    prompt_tokens: int
    history: list[int]  # the tokens known so far; left empty when no penalty reads them
    banned: frozenset[int]


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence, for one model."""

    start: int
    end: int
    tokens: list[int]
    pages: dict[PoolId, Pages]
    copies: list[BlockCopy] = field(default_factory=list)
    tree: Tree | None = None  # the shape of its last tokens, unless each follows the one before
    draw: Draw | None = None  # when set, sample the token at position `end`
    # When set, the last token is not among `tokens`: it is this draw of the previous step.
    carried_from: int | None = None

    def part(self, start: int, end: int, block_size: int) -> "Chunk":
        """For attention alone: some of its rows, and just the pages that they see."""
        pages, last = {}, blocks_for(end, block_size)
        for pool, (first, blocks) in self.pages.items():
            visible = first_visible_block(start, pool.window, block_size)
            pages[pool] = Pages(visible, blocks[visible - first : last - first])
        return Chunk(start, end, [], pages)


# The chunks for each model. Only the target's have draws.
Step = dict[str, list[Chunk]]
# For each draw, in order, the tokens that it gave: at least one.
StepResult = list[list[Sample]]
