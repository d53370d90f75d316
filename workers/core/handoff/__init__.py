"""Where the scheduler meets the transfer protocol."""
