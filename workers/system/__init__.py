"""Operating-system helpers: cgroup limits, freed memory and thread stacks."""
