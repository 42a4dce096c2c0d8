"""Getting what a live Agent has seen onto the server's disk, once, and the fleet's view back."""
