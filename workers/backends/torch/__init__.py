"""Reference kernels in plain PyTorch, which run on any device."""
