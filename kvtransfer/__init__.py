"""Moving KV blocks between workers.

It is pure, but for `nixl_transport` and what that uses: `cuda_ipc`, `paths` and `processes`.
"""
