"""Lists of rows or tokens, put on the device."""

import numpy as np
from torch import Tensor

from workers.backends.attention import Upload


def upload_ints(upload: Upload, values: list[int]) -> Tensor:
    return upload(np.array(values, dtype=np.int64))
