"""Model families. Each reads its `config.json`, and says which layers its models have."""
