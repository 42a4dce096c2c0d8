"""Plain Thompson samplers to compare with: one that sees every reward, and M that never talk."""

import numpy as np

from brigand.agent.sources.base import SimulatedSource
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.quadrature import chances_of_best
from brigand.common.stats.random_streams import POLICY, random_stream
from brigand.common.stats.reward_models import reward_model
from brigand.proto.experiment_pb2 import Definition

# Refreshing the posterior at each 2% of growth gives the regret of refreshing it at every pull.
GROWTH = 0.02


def thompson(definition: Definition, rank: int, pulls: int) -> tuple[Evidence, Array]:
    """One sampler with a flat prior. Returns its evidence, and rows of its pulls and its regret so far."""
    model, source = reward_model(definition.settings), SimulatedSource(definition, rank)
    rng, arms = random_stream(definition.settings.seed, POLICY, rank), np.arange(len(definition.arms))
    evidence, made, curve = Evidence.empty(len(arms)), 0, [(0, 0.0)]
    while made < pulls:
        batch, posterior = min(max(int(GROWTH * made), 1), pulls - made), model.posterior(evidence)
        if batch <= 16:
            counts = np.bincount([posterior.sample(rng).argmax() for _ in range(batch)], minlength=len(arms))
        else:
            counts = rng.multinomial(batch, chances_of_best(posterior))
        evidence += source.pull(arms, counts)
        made += batch
        curve.append((made, source.regret))
    return evidence, np.array(curve)


def play_baseline(definition: Definition) -> tuple[Evidence, Array]:
    """As `thompson`, for the whole fleet."""
    settings = definition.settings
    if settings.algorithm == "central":
        return thompson(definition, 0, settings.agents * settings.horizon)
    alone = [thompson(definition, rank, settings.horizon) for rank in range(settings.agents)]
    evidence = sum((seen for seen, _ in alone[1:]), alone[0][0])
    return evidence, np.sum([curve for _, curve in alone], axis=0)
