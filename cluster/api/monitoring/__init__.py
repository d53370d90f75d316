"""The answers of `/health`, `/status` and `/metrics`."""
