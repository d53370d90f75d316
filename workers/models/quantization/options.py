"""Checking the options of a `quantization_config`."""

from typing import Any


def expect_option(options: dict[str, Any], name: str, *allowed: Any, prefix: str = "") -> None:
    """Raise `ValueError` unless the option has an allowed value. `None` allows its absence."""
    if options.get(name) not in allowed:
        choices = " or ".join(repr(value) for value in allowed if value is not None)
        raise ValueError(f"{prefix}{name} {options.get(name)!r} is not supported; {choices} is")
