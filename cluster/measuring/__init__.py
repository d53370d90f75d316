"""What `baton simulate` and `baton bench` share: traces, flags, percentiles and charts."""
