"""Independent random streams from one seed, and rounding by them."""

import numpy as np

from brigand.common.stats.evidence import Array

# What a random stream is for. Streams with different keys are independent.
POLICY, REWARDS, COORDINATOR, FAMILY, BURN_IN = range(5)


def random_stream(seed: int, purpose: int, key: int) -> np.random.Generator:
    """`key` is an agent's rank, or the coordinator's round: a restarted coordinator then draws as it would have."""
    return np.random.default_rng([purpose, key, seed])


def apportion(shares: Array, pulls: int, rng: np.random.Generator) -> Array:
    """Whole numbers that sum to `pulls`, each within 1 of its share and equal to it on average (Madow, 1949)."""
    marks = np.minimum(np.floor(shares.cumsum() * pulls + rng.random()), pulls).astype(np.int64)
    marks[shares.nonzero()[0][-1] :] = pulls
    return np.asarray(marks - np.concatenate([[0], marks[:-1]]))
