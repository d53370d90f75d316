"""What every API shares over HTTP: the server, its guards, reading bodies and sending answers."""
