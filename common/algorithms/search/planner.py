"""Which arms a search pulls next: those that could change its answer, until it is sure."""

from dataclasses import dataclass

import numpy as np

from brigand.common.algorithms.search.paired import PairedFit
from brigand.common.algorithms.search.stopping import log_likelihood_ratios, threshold
from brigand.common.stats.empirical_bayes import fitted_priors
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.posteriors import Posterior
from brigand.common.stats.priors import Priors
from brigand.common.stats.random_streams import COORDINATOR, random_stream
from brigand.common.stats.reward_models import reward_model
from brigand.common.stats.ties import best_arm
from brigand.proto.experiment_pb2 import Definition


class SearchConstants:
    # A step adds at most this share to what has been spent, so that it overshoots a sure answer by no more.
    GROWTH = 0.1
    FEWEST_STEPS = 80
    # How strongly a step favours the arms that are worth most to pull.
    GREED = 2.5
    # Before a Gaussian search may stop, each arm has shown its own noise, and the winner has had the chance to show
    # any outcome that comes in 2% of pulls.
    RIVAL_PULLS, WINNER_PULLS = 5, 150
    # With cases and no `stop_at`, an arm is a contender until it is ruled out this surely.
    CONTENDER_CONFIDENCE = 0.999
    OPENING_SHARE, OPENING_CALLS = 0.25, 40
    A = 1
    LEAD = 1
    CASE_GREED = 5


@dataclass(frozen=True)
class Plan:
    # How many pulls each arm should get, in fractions. None if no more are needed.
    pulls: Array | None
    sure: bool = False


def searching_shares(posterior: Posterior, top: int, closed: Array, greed: float, power: float = 1) -> Array:
    """Each arm is worth σ·φ(z): z is the normal score at which it would enter or leave the top, and σ its spread there.

    That is the leading term of the expected improvement on the leader or, for the leader, of the runner-up on it.
    """
    means = posterior.mean
    if len(means) <= top:
        return np.asarray(~closed / (~closed).sum())
    order = np.argpartition(-means, [top - 1, top])
    bars = posterior.to_axis(means[order[top - 1 : top + 1]])
    inside = np.zeros(len(means), bool)
    inside[order[:top]] = True
    to_enter, to_leave = posterior.normal_scores(bars)
    squares = np.where(closed, np.inf, np.where(inside, to_leave, to_enter) ** 2)
    bar, width = np.where(inside, bars[1], bars[0]), posterior.location_scale()[1]
    spread = np.maximum(posterior.to_score(bar + width / 2) - posterior.to_score(bar - width / 2), 1e-300)
    # When even the nearest is far, small differences in z would give a whole step to one arm.
    log_worth = power * np.log(spread) - squares / max(squares.min(), 2)
    shares = np.exp(greed * (log_worth - log_worth.max()))
    return np.asarray(shares / shares.sum())


class Planner:
    def __init__(self, definition: Definition) -> None:
        self.settings = settings = definition.settings
        self.model, self.priors = reward_model(settings), Priors(definition)
        self._definition = definition
        self._tie_order = random_stream(settings.seed, COORDINATOR, 2**34).permutation(len(definition.arms))
        self.top, self._cases = settings.top or 1, len(definition.cases.names)
        self.budget = settings.budget or settings.agents * settings.horizon

    def posterior(self, evidence: Evidence) -> Posterior:
        return self.model.posterior(evidence, self.priors.given(evidence))

    def ranking(self, evidence: Evidence, usable: Array) -> Array:
        """The usable arms that have been tried, best first."""
        posterior = self.posterior(evidence)
        if not len(arms := self._best_first(posterior, usable & (evidence.pulls > 0))):
            return arms
        best = best_arm(self._definition, evidence, posterior, arms)
        return np.array([best, *arms[arms != best]])

    def _best_first(self, posterior: Posterior, eligible: Array) -> Array:
        arms = self._tie_order[eligible[self._tie_order]]
        return np.asarray(arms[np.argsort(-posterior.mean[arms], kind="stable")])

    def step_size(self, spent: int, arms: int) -> float:
        return min(max(SearchConstants.GROWTH * spent, arms), self.budget / SearchConstants.FEWEST_STEPS)

    def plan(
        self, evidence: Evidence, usable: Array, size: float, given: Array, room: Array, fit: PairedFit | None = None
    ) -> Plan:
        """About `size` pulls. By arm, `given` counts those made or under way, and `room` those that can still be."""
        posterior = self.posterior(evidence)
        made = evidence.pulls if fit is None else fit.raw.pulls
        # Every arm is tried before any is favoured.
        owed = np.minimum(np.maximum(self._opening(int(usable.sum())) - given, 0), room) * usable
        if owed.any():
            return Plan(owed)
        top = self._best_first(posterior, usable & (made > 0))[: self.top]
        wanted = usable.copy()
        if len(top) and (self.settings.HasField("stop_at") or fit):
            wanted = usable & ~self._ruled_out(evidence, top, made.sum(), fit)
            if not wanted.sum() > len(top):
                owed = np.minimum(np.maximum(self._least_to_stop(top, len(made)) - given, 0), room) * usable
                if owed.any():
                    return Plan(owed)
                if self.settings.HasField("stop_at"):
                    return Plan(None, sure=True)
        arms = np.flatnonzero(wanted)
        if not room[arms].any():
            return Plan(None)
        # Calls that are under way will narrow the beliefs, whatever they show.
        coming = (np.maximum(given, 1) / np.maximum(made, 1))[arms]
        beliefs = [posterior]
        if self.priors.from_family:  # A family's prior guides only half the pulls, since it may be wrong.
            beliefs.append(self.model.posterior(evidence, fitted_priors(self.model, evidence)))
        greed, power = (SearchConstants.CASE_GREED, SearchConstants.A) if fit else (SearchConstants.GREED, 1)
        pulls = np.zeros(len(made))
        for belief in beliefs:
            narrowed = belief[arms].with_variance_floor().sharpened(coming)  # type: ignore[arg-type]
            pulls[arms] += size / len(beliefs) * searching_shares(narrowed, self.top, room[arms] <= 0, greed, power)
        if fit and len(top):
            # The top goes furthest, since a rival's calls tell most on cases that the top has met.
            rivals = pulls > 0.02 * size
            rivals[top] = False
            depth = SearchConstants.LEAD * (given + pulls)[rivals].max(initial=0)
            pulls[top] = np.maximum(pulls[top], np.minimum(depth - given[top], size))
            pulls *= size / pulls.sum()
        return Plan(np.minimum(pulls, room))

    def _opening(self, arms: int) -> float:
        if not self._cases:
            return 1
        return max(min(SearchConstants.OPENING_SHARE * self.budget // arms, SearchConstants.OPENING_CALLS), 1)

    def _ruled_out(self, evidence: Evidence, top: Array, calls: float, fit: PairedFit | None) -> Array:
        """The arms that every arm of the top beats."""
        settings = self.settings
        needed = threshold(settings.stop_at or SearchConstants.CONTENDER_CONFIDENCE, calls)
        out = np.ones(len(evidence), bool)
        for chosen in top.tolist():
            ratios = log_likelihood_ratios(self.model, evidence, chosen, settings.tolerance)
            out &= ratios > needed
            if fit and (out & (ratios < 10 * needed)).any():
                out &= ratios > needed * fit.misfit(chosen)
        out[top] = False
        return out

    def _least_to_stop(self, top: Array, arms: int) -> Array:
        """The pulls that each arm needs. Nothing but its own rewards tells how far a Gaussian arm's can stray."""
        least = np.zeros(arms)
        if self.settings.reward == "gaussian":
            least[:], least[top] = SearchConstants.RIVAL_PULLS, SearchConstants.WINNER_PULLS
        return least
