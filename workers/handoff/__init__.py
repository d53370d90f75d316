"""Where the scheduler meets the transfer protocol: one module for each end."""
