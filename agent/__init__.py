"""The side that pulls arms. Never imports the server."""
