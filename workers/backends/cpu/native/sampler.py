"""Calls the fused sampler of `sampler.c`."""

from array import array

import numpy as np
import torch
from torch import Tensor

from workers.backends.cpu.native.library import Library
from workers.backends.sampling import FusedInputs


def native_sample(
    library: Library, dtype: torch.dtype, logits: Tensor, inputs: FusedInputs
) -> Tensor:
    """`dtype` is the one that `library` was built for."""
    logits = (logits if logits.dtype == dtype else logits.float()).contiguous()
    rows, vocab_size = logits.shape
    params, keys, counts, step_tokens, places, masks = inputs
    unseen = None if places is None else np.where(places < 0, -1, step_tokens.numpy()[places])
    assert counts.shape[1] == vocab_size and params.flags.c_contiguous
    tokens = torch.empty(rows, dtype=torch.int64)
    fields = array("q", [logits.data_ptr(), logits.dtype == torch.float32, vocab_size])
    fields.extend([params.ctypes.data, 0 if keys is None else keys.ctypes.data, counts.data_ptr()])
    fields.extend([0, 0] if unseen is None else [unseen.ctypes.data, unseen.shape[1]])
    fields.extend([0, 0] if masks is None else [masks.ctypes.data, masks.shape[1]])
    fields.append(tokens.data_ptr())
    library.run(library.call("sample", fields.buffer_info()[0]), range(rows))
    return tokens
