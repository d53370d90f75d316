"""One rank's shards of a model's tensors, by name, whatever their source and format."""
