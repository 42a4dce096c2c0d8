"""Reports: the same pages as files and served live, with their tables, and metrics."""
