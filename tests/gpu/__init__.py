"""The checks of the CUDA path, on a card or on the emulated GPU."""
