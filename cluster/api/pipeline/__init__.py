"""The path of every request, whatever its API: tokenize, validate, run, and parse the output."""
