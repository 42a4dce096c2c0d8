"""An elimination rule of one's own: successive elimination on empirical means, by Hoeffding's bound.

brigand simulate --rule examples.hoeffding:Hoeffding
"""

import numpy as np

import brigand


class Hoeffding(brigand.Rule):
    def quota(self, phase, pulls):
        """Bring every arm to 10, 20, 40, … pulls."""
        return np.maximum(5 * 2**phase - pulls, 0)

    def samples(self, standing, rng):
        return standing.observed

    def margins(self, standing, theta):
        return standing.span * np.sqrt(np.log(self.arms * self.horizon) / (5 * 2**standing.phase))
