"""`baton status`: a running server, as its live page shows it, in a terminal."""
