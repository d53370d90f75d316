"""What a test needs from the machine."""

import os

import pytest


def require(condition: object, reason: str) -> None:
    """Skips the test. With BATON_NO_SKIPS set it fails, so that CI cannot lose a test unseen."""
    __tracebackhide__ = True
    if condition:
        return
    if os.environ.get("BATON_NO_SKIPS"):
        pytest.fail(f"{reason} (and BATON_NO_SKIPS is set)", pytrace=False)
    pytest.skip(reason)
