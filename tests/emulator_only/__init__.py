"""Tests of the emulated GPU itself, and of what only it can show."""
