"""The prior service: what the experiments of a family have taught, for the next to start from."""
