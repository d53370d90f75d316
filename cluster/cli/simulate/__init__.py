"""`baton simulate`: a trace through the real ingress and worker cores, on simulated time."""
