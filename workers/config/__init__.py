"""A worker's settings, and the errors that an operator can mend."""
