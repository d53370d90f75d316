"""JSON Schema: the part that a grammar can enforce, and the check of an answer against it all."""
