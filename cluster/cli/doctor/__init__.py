"""`baton doctor`: what this machine has for serving, and how to mend what it lacks."""
