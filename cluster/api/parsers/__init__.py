"""Reasoning and tool calls: how models write them, how they are read, and how they are enforced.

A new form needs a file, its line in `registry.py`, and its name in the settings.
"""
