"""Reasoning and tool calls: how models write them, how they are read, and how they are enforced."""
