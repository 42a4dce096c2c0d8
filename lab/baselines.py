"""Plain Thompson samplers to compare with: one that sees every reward, and M that never talk."""

from dataclasses import replace

import numpy as np

from brigand.agent.sources.base import SimulatedSource
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.posteriors import Posterior
from brigand.common.stats.priors import ExperimentPrior
from brigand.common.stats.quadrature import chances_of_best
from brigand.common.stats.random_streams import POLICY, random_stream
from brigand.common.stats.reward_models import reward_model
from brigand.proto.experiment_pb2 import Definition

# Refreshing the posterior at each 2% of growth gives the regret of refreshing it at every pull.
GROWTH = 0.02


class Sampler:
    """Its prior is the definition's, if that has one, and else flat."""

    def __init__(self, definition: Definition) -> None:
        self._definition, self._model, self._priors = (
            definition,
            reward_model(definition.settings),
            ExperimentPrior(definition),
        )

    def posterior(self, evidence: Evidence) -> Posterior:
        priors = self._priors.given(evidence) if self._priors.from_family else None
        if priors and not self._definition.prior.HasField("profile"):
            priors = replace(priors, flat_share=0)  # Explicit hyperparameters are taken at their word.
        return self._model.posterior(evidence, priors)

    def play(self, rank: int, pulls: int) -> tuple[Evidence, Array]:
        """Returns the evidence, and rows of the pulls and the regret so far."""
        source, arms = SimulatedSource(self._definition, rank), np.arange(len(self._definition.arms))
        rng = random_stream(self._definition.settings.seed, POLICY, rank)
        evidence, made, curve = Evidence.empty(len(arms)), 0, [(0, 0.0)]
        while made < pulls:
            batch, posterior = min(max(int(GROWTH * made), 1), pulls - made), self.posterior(evidence)
            if batch <= 16:
                counts = np.bincount([posterior.sample(rng).argmax() for _ in range(batch)], minlength=len(arms))
            else:
                counts = rng.multinomial(batch, chances_of_best(posterior))
            evidence += source.pull(arms, counts)
            made += batch
            curve.append((made, source.regret))
        return evidence, np.array(curve)
