"""The forms in which models write tool calls: one file each, listed in `registry`."""
