"""Moving KV blocks between workers. Only `nixl_transport` touches memory or the network."""
