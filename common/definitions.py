"""What follows from an experiment's definition alone: its reward model, its priors and its random streams."""

import numpy as np

from brigand.common.evidence import Array, Evidence
from brigand.common.rewards import ArmPriors, Bounded, Gaussian, RewardModel
from brigand.common.shrinkage import fitted_priors
from brigand.proto.experiment_pb2 import Definition, Settings

# What a random stream is for. Streams with different keys are independent.
POLICY, REWARDS, COORDINATOR = range(3)


def random_stream(seed: int, purpose: int, key: int) -> np.random.Generator:
    """`key` is an agent's rank, or the coordinator's round: a restarted coordinator then draws as it would have."""
    return np.random.default_rng([purpose, key, seed])


def reward_model(settings: Settings) -> RewardModel:
    minimize = settings.goal == "minimize"
    if settings.reward == "gaussian":
        return Gaussian(minimize)
    low, high = settings.reward_range
    return Bounded(low, high, minimize)


def gaps(definition: Definition) -> Array:
    """How much worse than the best each arm's true mean is: the regret of one pull."""
    means = np.array(definition.means[:])
    return np.asarray(means - means.min() if definition.settings.goal == "minimize" else means.max() - means)


class Priors:
    """An experiment's prior: its family's if it has one, else one fitted across its own arms."""

    def __init__(self, definition: Definition) -> None:
        self._model = reward_model(definition.settings)
        prior = definition.prior
        # What is believed before any pull. Elimination uses this, since no agent sees all the evidence.
        self.initial = ArmPriors(np.array(prior.means), np.array(prior.variances)) if prior.means else None

    def given(self, evidence: Evidence) -> ArmPriors | None:
        """The prior for each arm, in the light of what all the arms have shown."""
        if self.initial is None:
            return fitted_priors(self._model, evidence)
        return self.initial
