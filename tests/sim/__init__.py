"""A deterministic simulator: the real cores, on a made-up clock, network and model."""
