"""The answers of `/status` and `/metrics`."""
