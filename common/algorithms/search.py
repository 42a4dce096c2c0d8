"""The pooled algorithm on a budget: pulls go where they could change the winner, until it is sure or all is spent."""

import math

import numpy as np

from brigand.common.algorithms.interface import Fleet
from brigand.common.algorithms.pooled import Pooled
from brigand.common.stats.empirical_bayes import fitted_priors
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.posteriors import Posterior
from brigand.common.stats.quadrature import chance_within

# A round adds at most this share to what has been spent, so that it overshoots a sure answer by no more.
GROWTH = 0.1
FEWEST_ROUNDS = 80
# Before a Gaussian search may stop, each arm has shown its own noise, and the winner has had the chance to show any
# outcome that comes in 2% of pulls.
RIVAL_PULLS, WINNER_PULLS = 5, 150
# How strongly a round favours the arms that are worth most to pull.
GREED = 2.5


def searching_shares(posterior: Posterior) -> Array:
    """Each arm is worth σ·φ(z): z is the normal score at which it would change the winner, and σ its spread there.

    That is the leading term of the expected improvement on the leader or, for the leader, of the runner-up on it.
    """
    means = posterior.mean
    if len(means) == 1:
        return np.ones(1)
    runner_up, leader = np.argpartition(means, -2)[-2:]
    bars = posterior.to_axis(means[[leader, runner_up]])
    is_leader = np.arange(len(means)) == leader
    to_lead, to_fall = posterior.normal_scores(bars)
    squares = np.where(is_leader, to_fall, to_lead) ** 2
    bar, width = np.where(is_leader, bars[1], bars[0]), posterior.location_scale()[1]
    spread = np.maximum(posterior.to_score(bar + width / 2) - posterior.to_score(bar - width / 2), 1e-300)
    # When even the nearest is far, small differences in z would give a whole round to one arm.
    log_worth = np.log(spread) - squares / max(squares.min(), 2)
    shares = np.exp(GREED * (log_worth - log_worth.max()))
    return np.asarray(shares / shares.sum())


class Search(Pooled):
    def _plan(self, fleet: Fleet, arms: Array) -> None:
        settings, spent = self.settings, fleet.spent
        budget = settings.budget or settings.agents * settings.horizon
        room = (settings.horizon - fleet.clock) * len(fleet.ranks)
        beliefs = self._beliefs(fleet.evidence, arms)
        seen = fleet.evidence[arms]
        winner = int(beliefs[0].mean.argmax())
        sure = settings.HasField("stop_at") and all(self._is_sure(belief, winner, spent) for belief in beliefs)
        # Every arm is tried once before any is favoured.
        owed = np.maximum((self._least_to_stop(seen) if sure else 1) - seen.pulls, 0)
        if sure and not owed.any():
            fleet.end("sure")
        elif spent >= budget or room <= 0:
            fleet.end("budget" if settings.budget and spent >= budget else "horizon")
        else:
            pulls = min(max(GROWTH * spent, len(arms), owed.sum()), budget / FEWEST_ROUNDS)
            pulls = min(fleet.slots * math.ceil(pulls / fleet.slots), budget - spent, room)
            wanted = owed + max(pulls - owed.sum(), 0) * np.mean([*map(searching_shares, beliefs)], axis=0)
            self._order(fleet, arms, wanted / wanted.sum(), pulls)

    def _beliefs(self, evidence: Evidence, arms: Array) -> list[Posterior]:
        """With a family's prior, also those without it: it may guide half the pulls, but cannot vouch for a winner."""
        priors = [self.priors.given(evidence)]
        if self.priors.initial:
            priors.append(fitted_priors(self.model, evidence))
        return [self.model.posterior(evidence, each)[arms].with_variance_floor() for each in priors]

    def _is_sure(self, posterior: Posterior, winner: int, spent: int) -> bool:
        doubt = 1 - chance_within(posterior, winner, self.settings.tolerance / self.model.unit)
        # Each doubling of the evidence is another chance for luck to look like certainty, so they share the doubt.
        arms = len(posterior.mean)
        doublings = math.log2(2 + spent / arms)
        # With few rivals to beat, luck has it easier still.
        return doubt * doublings * max(2 * doublings / arms, 1) <= 1 - self.settings.stop_at

    def _least_to_stop(self, seen: Evidence) -> Array | int:
        """The pulls that each arm needs. Nothing but its own rewards tells how far a Gaussian arm's can stray."""
        if self.settings.reward != "gaussian":
            return 1
        scores = self.model.scores(seen)
        return np.where(scores == scores.max(), WINNER_PULLS, RIVAL_PULLS)
