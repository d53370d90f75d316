"""The layers that model families are composed of."""
