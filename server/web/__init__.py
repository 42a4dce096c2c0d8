"""The server's HTTP side: live pages and Prometheus metrics."""
