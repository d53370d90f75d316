"""Tokens that share a chunk without all following one another: drafts, or items to score."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

ROOT = -1  # the token just before the tree


@dataclass(frozen=True)
class Tree:
    """A node sees what the root sees, its ancestors and itself, and stands just after its parent.

    Its KV is written in the order of the nodes, so only a leading chain lies where it belongs.
    """

    parents: tuple[int, ...]  # for each node, an earlier node or `ROOT`

    def __len__(self) -> int:
        return len(self.parents)

    @staticmethod
    def of_paths(lengths: Iterable[int]) -> "Tree":
        """Paths that each start at the root, laid end to end."""
        parents: list[int] = []
        for length in lengths:
            parents += [ROOT, *range(len(parents), len(parents) + length - 1)]
        return Tree(tuple(parents))

    @staticmethod
    @cache
    def chain(length: int) -> "Tree":
        return Tree(tuple(range(ROOT, length - 1)))

    @cached_property
    def is_chain(self) -> bool:
        return self.parents == tuple(range(ROOT, len(self) - 1))

    @cached_property
    def depths(self) -> list[int]:
        """A child of the root is at 1."""
        depths: list[int] = []
        for parent in self.parents:
            depths.append(1 if parent == ROOT else depths[parent] + 1)
        return depths

    def path_to(self, node: int) -> list[int]:
        path = []
        while node != ROOT:
            path.append(node)
            node = self.parents[node]
        return path[::-1]
