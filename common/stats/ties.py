"""Breaking ties between arms by the seed and their names, so that no result depends on the order of the rows."""

import hashlib

import numpy as np

from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.posteriors import Posterior
from brigand.proto.experiment_pb2 import Definition

# Arms with the same observed mean tie if their posterior means are within this many standard deviations. A pull more
# or less, left over by rounding, then decides nothing.
NEAR = 0.2


def best_arm(definition: Definition, evidence: Evidence, posterior: Posterior, candidates: Array) -> int:
    """Of these arms, the one with the best posterior mean."""
    means, observed = posterior.mean[candidates], evidence.means[candidates]
    best = means.argmax()
    near = means >= means[best] - NEAR * np.sqrt(posterior.variance[candidates[best]])
    tied: list[int] = candidates[(means == means[best]) | (near & (observed == observed[best]))].tolist()
    seed, names = definition.settings.seed, definition.arms
    return max(tied, key=lambda arm: hashlib.blake2s(f"{seed} {names[arm]}".encode()).digest())


def best_first(scores: Array, rng: np.random.Generator) -> Array:
    """The places of the scores, from the largest down, with ties in random order."""
    return np.lexsort((rng.random(len(scores)), -scores))
