"""Kernels and memory for each kind of device, behind `base.Backend`."""
