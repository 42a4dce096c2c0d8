"""Every figure in docs/benchmarks.md. Each speed is a ratio to a peer or a floor that is measured in the same run."""
