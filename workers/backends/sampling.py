"""The interface of a fused sampler, which a back end may offer in place of PyTorch's operations."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class FusedInputs(NamedTuple):
    """What a fused sampler needs for each row of logits. A field is None if no row needs it."""

    params: NDArray[np.void]  # of `PARAMS_DTYPE`; a row has penalties if it has a `count_row`
    keys: NDArray[np.int32] | None  # two words that key its noise
    counts: Tensor  # the tensor of `Penalties`
    step_tokens: Tensor  # the step's inputs
    unseen: NDArray[np.int64] | None  # which of those its counts lack, padded with -1
    masks: NDArray[np.uint8] | None  # a bit for each token that it may have, the lowest first


# From logits, in the model's dtype or in float32, to a token for each row.
FusedSample = Callable[[Tensor, FusedInputs], Tensor]
