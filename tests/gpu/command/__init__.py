"""The parts of `python -m tests.gpu`. Only its child processes import PyTorch."""
