"""What spans workers: the HTTP API, the router, the Serve application and the command line."""
