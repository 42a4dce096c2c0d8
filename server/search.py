"""The pooled algorithm on a budget: pulls go where they could change the winner, until it is sure or all is spent."""

import math

import numpy as np

from brigand.common.evidence import Array
from brigand.common.posteriors import Posterior
from brigand.common.quadrature import chance_within
from brigand.server.pooled import PooledCoordinator

# A round adds at most this share to what has been spent, so that it overshoots a sure answer by no more.
GROWTH = 0.1
FEWEST_ROUNDS = 80
# Fewer say too little about how noisy Gaussian rewards are, as when the first few happen to tie.
FEWEST_PULLS = 20
# How strongly a round favours the arms that are worth most to pull.
GREED = 4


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
    bar, width = np.where(is_leader, bars[1], bars[0]), posterior.bell()[1]
    spread = np.maximum(posterior.to_score(bar + width / 2) - posterior.to_score(bar - width / 2), 1e-300)
    # When even the nearest is far, small differences in z would give a whole round to one arm.
    log_worth = np.log(spread) - squares / max(squares.min(), 2)
    shares = np.exp(GREED * (log_worth - log_worth.max()))
    return np.asarray(shares / shares.sum())


class SearchCoordinator(PooledCoordinator):
    def _plan(self, arms: Array, rng: np.random.Generator) -> None:
        settings, spent = self.settings, self.run.spent
        budget = settings.budget or settings.agents * settings.horizon
        room = (settings.horizon - self.run.current.clock) * len(self.roster)
        posterior = self.model.posterior(self.totals, self.priors.given(self.totals))[arms]
        untried = self.totals.pulls[arms] == 0
        if settings.HasField("stop_at") and not untried.any() and self._is_sure(posterior):
            self._end("sure")
        elif spent >= budget or room <= 0:
            self._end("budget" if spent >= budget else "horizon")
        else:
            slots = sum(member.concurrency for member in self.roster)
            pulls = min(max(GROWTH * spent, len(arms)), budget / FEWEST_ROUNDS)
            pulls = min(slots * math.ceil(pulls / slots), budget - spent, room)
            # Every arm is tried once before any is favoured.
            wanted = untried + max(pulls - untried.sum(), 0) * searching_shares(posterior)
            self._order(arms, wanted / wanted.sum(), pulls, rng)

    def _is_sure(self, posterior: Posterior) -> bool:
        doubt = 1 - chance_within(posterior, int(posterior.mean.argmax()), self.settings.tolerance / self.model.unit)
        # Each doubling of the evidence is another chance for luck to look like certainty, so they share the doubt.
        doublings = math.log2(2 + self.run.spent / len(posterior.mean))
        return self.pulls >= FEWEST_PULLS and doubt * doublings <= 1 - self.settings.stop_at
