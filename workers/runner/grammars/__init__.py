"""Token masks from llguidance, made in a process for each call so that none stalls a step."""
