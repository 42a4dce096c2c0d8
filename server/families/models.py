"""What the prior service asks of a family's model, and the two models whose hyperparameters the user gives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from brigand.common.algorithms.meta_ts import BetaHierarchy, GaussianHierarchy
from brigand.common.stats.evidence import Array, Evidence
from brigand.proto.families_pb2 import Hyperparameters, Prior

# What a belief in a σ that the user gave is worth.
KNOWN_NOISE_PULLS = 1e6


@dataclass
class SufficientStats:
    """All that a model knows: sums over tasks, some for the whole family, and a row for each of the arms in hand."""

    whole: Array
    rows: Array

    def add_to_rows(self, arms: Array, changes: Array) -> None:
        """Both have a row for each task. Tasks may share an arm, so they take turns."""
        for places, change in zip(arms, changes, strict=True):
            self.rows[places] += change


class Model(ABC):
    """Sums start as zeros. A task's term is stored, and taking it out again undoes the task.

    Tasks come in batches of one size: `arms` and `evidence` have a row for each, and `arms` indexes `sums.rows`.
    """

    whole_size: int
    row_size: int

    @abstractmethod
    def terms(self, sums: SufficientStats, arms: Array, evidence: Evidence) -> tuple[Array, Array]:
        """The numbers of the tasks that have something to teach this model, and a row for each of those."""

    @abstractmethod
    def add(self, sums: SufficientStats, arms: Array, terms: Array, sign: int) -> None: ...

    @abstractmethod
    def prior(self, sums: SufficientStats, rng: np.random.Generator | None) -> Prior:
        """Meta-TS's draw of the meta-parameter; or, with no `rng`, AdaTS's average over it."""


class FixedGaussianModel(Model):
    whole_size, row_size = 0, 2

    def __init__(self, given: Hyperparameters) -> None:
        self._hierarchy = GaussianHierarchy.of(given)

    def terms(self, sums: SufficientStats, arms: Array, evidence: Evidence) -> tuple[Array, Array]:
        return np.arange(len(arms)), np.hstack(list(self._hierarchy.term(evidence.pulls, evidence.total)))

    def add(self, sums: SufficientStats, arms: Array, terms: Array, sign: int) -> None:
        sums.add_to_rows(arms, sign * terms.reshape(len(arms), 2, -1).swapaxes(1, 2))

    def prior(self, sums: SufficientStats, rng: np.random.Generator | None) -> Prior:
        hierarchy = self._hierarchy
        gamma = hierarchy.meta_posterior(sums.rows.T)
        means, doubts = (gamma.draw(rng), np.zeros(len(sums.rows))) if rng else gamma
        variances = hierarchy.sigma_0**2 + doubts
        return Prior(means=means, variances=variances, noise=hierarchy.sigma**2, noise_pulls=KNOWN_NOISE_PULLS)


class FixedBetaModel(Model):
    """Serves the mean and variance of the candidates' mixture. A task with another number of arms is passed over."""

    row_size = 0

    def __init__(self, given: Hyperparameters) -> None:
        self._hierarchy = BetaHierarchy.of(given)
        self.whole_size = len(given.candi_means)

    def terms(self, sums: SufficientStats, arms: Array, evidence: Evidence) -> tuple[Array, Array]:
        tasks = np.arange(len(arms) if self._hierarchy.alpha.shape[1] in (1, arms.shape[1]) else 0)
        return tasks, np.array([self._hierarchy.term(evidence.pulls[task], evidence.total[task]) for task in tasks])

    def add(self, sums: SufficientStats, arms: Array, terms: Array, sign: int) -> None:
        sums.whole += sign * terms.sum(axis=0)

    def prior(self, sums: SufficientStats, rng: np.random.Generator | None) -> Prior:
        hierarchy = self._hierarchy
        chances = (
            np.eye(self.whole_size)[hierarchy.draw(sums.whole, rng)] if rng else hierarchy.meta_posterior(sums.whole)
        )
        rates, spreads = hierarchy.task_prior(np.arange(self.whole_size))
        means = chances @ rates
        variances = chances @ (spreads + (rates - means) ** 2)
        return Prior(means=np.resize(means, len(sums.rows)), variances=np.resize(variances, len(sums.rows)))
