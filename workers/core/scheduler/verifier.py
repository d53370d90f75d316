"""The one rule by which drafts are accepted: a draft stands if the target sampled that token."""

import numpy as np

from workers.core.arrays import Bools, Ints
from workers.core.scheduler.step import Drafts


def accepted_rows(drafts: Drafts, inputs: Ints, sampled: Ints) -> Bools:
    """For each sampled row, whether it lies on its sequence's accepted path. Every root does.

    The deepest path is taken, since siblings may be equal where whole paths were proposed.
    """
    parents, depths = drafts.parents, drafts.depths
    is_root, height, count = depths == 0, int(depths.max()), len(depths)
    matches: Bools = (inputs == sampled[parents]) | is_root
    ancestors = parents
    for _ in range(height.bit_length()):  # each round doubles the ancestors that are checked
        matches &= matches[ancestors]
        ancestors = ancestors[ancestors]
    # The greatest key is that of the deepest matching row, and of those the first.
    keys = np.where(matches, (depths + 1) * count - 1 - np.arange(count), 0)
    rows = count - 1 - np.maximum.reduceat(keys, is_root.nonzero()[0]) % count
    if np.count_nonzero(matches) == (depths[rows] + 1).sum():  # no side branch matches
        return matches
    accepted: Bools = is_root.copy()
    for _ in range(height):
        accepted[rows] = True
        rows = parents[rows]
    return accepted
