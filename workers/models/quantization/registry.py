"""Choosing the quantization method that a `config.json` asks for."""

import re
from collections.abc import Callable
from typing import Any

from workers.models.quantization.base import QuantizationMethod
from workers.models.quantization.compressed_tensors import CompressedTensorsFp8
from workers.models.quantization.options import expect_option
from workers.models.quantization.unquantized import Unquantized

# By `quant_method`. Each is built from the whole `quantization_config`.
METHODS: dict[str, Callable[[dict[str, Any]], QuantizationMethod]] = {
    "compressed-tensors": CompressedTensorsFp8,
}


def quantization_method(model_config: dict[str, Any]) -> QuantizationMethod:
    """Raises `ValueError`, which names what is not supported."""
    written = model_config.get("quantization_config") or model_config.get("compression_config")
    if not written:
        return Unquantized()
    try:
        expect_option(written, "quant_method", *METHODS)
        return METHODS[written["quant_method"]](written)
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"quantization_config is malformed: {error!r}") from error
    except ValueError as error:
        raise ValueError(f"in quantization_config, {error}") from error
