"""The engine and the transfer against their device's limits, with no Ray and no downloads."""
