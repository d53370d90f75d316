"""A checksum of weights that does not depend on how the ranks divide them.

Workers whose checksums differ exchange no KV. Tensors' names count too, so every node must store
a tied embedding and head under the same one.
"""

from hashlib import sha256, shake_128

import numpy as np
import torch
from torch import Tensor

from workers.backends.collective import TensorParallelGroup
from workers.models.weights.shards import Shard

LANES = 4
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Checksum:
    """The sum of each element's bits, times odd factors for its place on each axis of the whole.

    That runs at memory speed, where hashing would take minutes, and the sums of shards add up.
    """

    def __init__(self) -> None:
        self._lanes = np.zeros((2, LANES), np.uint32)

    def add(self, name: str, part: Tensor, shards: list[Shard]) -> None:
        bits = part.view(_BITS[part.itemsize])
        for axis, shard in enumerate(shards):
            others = [other for other in range(bits.dim()) if other != axis]
            sums = bits.sum(others, dtype=bits.dtype) if others else bits
            noise = shake_128(f"{name} {axis}".encode()).digest(shard.indices.stop * LANES * 4)
            factors = np.frombuffer(noise, np.uint32).reshape(-1, LANES)[shard.as_slice] | 1
            # In the top bits, so that the lanes wrap where the sums did.
            shifted = sums.cpu().numpy().astype(np.uint32) << (32 - 8 * part.itemsize)
            self._lanes[min(axis, 1)] += shifted @ factors

    def digest(self, ranks: TensorParallelGroup, device: torch.device) -> str:
        """Add up the checksums of all the ranks, which must call this together."""
        total = ranks.sum(torch.from_numpy(self._lanes.astype(np.int64)).to(device))
        return sha256(total.cpu().numpy().astype(np.uint32).tobytes()).hexdigest()[:16]
