"""All of a worker's decisions, with no tensor, socket, thread or clock."""
