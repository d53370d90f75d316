"""Weight formats. A new one is a `QuantizationMethod` and a line in `registry.py`."""
