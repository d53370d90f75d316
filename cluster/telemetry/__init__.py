"""Where each request's time went, and what an ingress has served."""
