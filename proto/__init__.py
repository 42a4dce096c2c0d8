"""The wire contract and its generated code. Imports nothing else of brigand."""
