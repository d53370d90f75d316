"""Deciding what each step computes."""
