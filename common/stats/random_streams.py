"""Independent random streams from one seed."""

import numpy as np

# What a random stream is for. Streams with different keys are independent.
POLICY, REWARDS, COORDINATOR, FAMILY = range(4)


def random_stream(seed: int, purpose: int, key: int) -> np.random.Generator:
    """`key` is an agent's rank, or the coordinator's round: a restarted coordinator then draws as it would have."""
    return np.random.default_rng([purpose, key, seed])
