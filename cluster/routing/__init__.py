"""Choosing the workers for each request."""
