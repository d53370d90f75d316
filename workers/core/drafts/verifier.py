"""The one rule by which drafts are accepted: a draft stands if the target drew that very token."""

from typing import NamedTuple

from workers.core.scheduler.step import SampleResult
from workers.core.scheduler.tree import ROOT, Tree
from workers.protocol.requests import Sample


class Verdict(NamedTuple):
    samples: list[Sample]  # one for each accepted draft, and one more
    accepted: list[int]  # their nodes
    in_place: int  # how many of those have their KV where the sequence needs it


def verify(tree: Tree, drawn: SampleResult) -> Verdict:
    """Takes the deepest path, since siblings may be equal where whole paths were proposed."""
    if not tree:
        return Verdict(drawn.samples, [], 0)
    depths = {ROOT: 0}
    for node, (parent, token) in enumerate(zip(tree.parents, drawn.drafts, strict=True)):
        if parent in depths and token == drawn.samples[parent + 1].token:
            depths[node] = depths[parent] + 1
    path = tree.path_to(max(depths, key=depths.__getitem__))
    samples = [drawn.samples[node + 1] for node in (ROOT, *path)]
    return Verdict(samples, path, sum(node == place for place, node in enumerate(path)))
