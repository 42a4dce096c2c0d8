"""What only the true means can tell."""

import numpy as np

from brigand.common.stats.evidence import Array
from brigand.proto.experiment_pb2 import Definition


def gaps(definition: Definition) -> Array:
    """How much worse than the best each arm's true mean is: the regret of one pull."""
    means = np.array(definition.means[:])
    return np.asarray(means - means.min() if definition.settings.goal == "minimize" else means.max() - means)
