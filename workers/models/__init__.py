"""Model families, each a forward pass over the paged cache."""
