"""Load and faults on a Ray cluster of several nodes."""
