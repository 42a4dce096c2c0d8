"""A result as text, HTML, charts and tables."""
