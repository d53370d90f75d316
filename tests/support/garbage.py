"""Keeps garbage collections short. A GPU worker makes several as it starts."""

import contextlib
import gc


@contextlib.contextmanager
def frozen_heap():
    """Gives a function to call between tests. Later collections pass over all that then lives."""

    def freeze():
        gc.collect()
        gc.freeze()

    try:
        yield freeze
    finally:
        gc.unfreeze()
