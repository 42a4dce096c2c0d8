"""Live traffic for any language: an HTTP face on Agent."""
