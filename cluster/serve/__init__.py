"""Running on Ray: deployments, membership, resources and the embedded cluster."""
