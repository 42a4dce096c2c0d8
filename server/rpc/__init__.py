"""The server's gRPC services, and who may call them."""
