"""`baton simulate`: a trace through the real router and cache, on workers that are modelled."""
