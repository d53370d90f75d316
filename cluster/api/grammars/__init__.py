"""Structured output: grammars for llguidance, and the checks of grammars and of answers."""
