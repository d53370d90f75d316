"""What `baton simulate`, `bench` and `status` share: traces, flags, fetching and figures."""
