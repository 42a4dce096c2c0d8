"""What to pull next: elimination rules, Thompson allocation, search and Meta-TS."""
