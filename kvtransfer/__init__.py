"""Moving KV blocks between workers.

As the lowest layer, it also has what its messages carry (`prompt`, `tenant`), and what all pure
code is given (`clock`, `outbox`).

It is pure, but for `nixl_transport` and what that uses: `cuda_ipc`, `paths` and `processes`.
"""
