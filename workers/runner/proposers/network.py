"""What chains and trees are both made with: a drafter as a machine of states."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from workers.backends.base import Executor
from workers.backends.products import Linear


class DraftNetwork(NamedTuple):
    """A node's state gives the logits of its children, and with a child's token, that one's input.

    A drafter with KV has `execute`, which turns inputs into states. Otherwise they are the same.
    """

    like_states: Tensor
    heads: list[Linear]  # the logits at each depth; the last also serves those beyond
    next_input: Callable[[Tensor, Tensor], Tensor]  # from tokens, and their parents' states
    execute: Executor | None = None
