"""Talking to a server: its methods, status codes, TLS, join URLs, and the two transports."""
