"""The scheduler: which tokens each step computes, as arrays over a persistent table of slots."""
