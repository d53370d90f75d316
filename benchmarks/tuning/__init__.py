"""Chooses the settings of the large models in `configs/`, by replaying traces on modelled GPUs."""
