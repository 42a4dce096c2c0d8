"""Which arms a search pulls next: those that could change its answer, until it is sure."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from brigand.common.algorithms.search.paired import PairedFit
from brigand.common.algorithms.search.stopping import (
    SensitivityInputs,
    beaten_together,
    log_likelihood_ratios,
    rare_outcomes,
    threshold,
)
from brigand.common.stats.empirical_bayes import fitted_priors
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.posteriors import Posterior
from brigand.common.stats.priors import ExperimentPrior
from brigand.common.stats.random_streams import COORDINATOR, random_stream
from brigand.common.stats.reward_models import Gaussian, reward_model
from brigand.common.stats.ties import best_arm
from brigand.proto.experiment_pb2 import Definition


class SearchConstants:
    # A step adds at most this share to what has been spent, so that it overshoots a sure answer by no more.
    GROWTH = 0.1
    FEWEST_STEPS = 80
    # How strongly a step favours the arms that are worth most to pull.
    GREED = 2.5
    # Before a Gaussian search may stop, the winner has had the chance to show any outcome that comes in 2% of pulls.
    # So has each rival if there are few. Many share so many pulls, and each has enough to show its noise.
    WINNER_PULLS, ALL_RIVALS_PULLS, RIVAL_PULLS = 150, 600, 5
    # With cases and no `stop_at`, an arm is a contender until it is ruled out this surely.
    CONTENDER_CONFIDENCE = 0.999
    # With cases and a budget, the field narrows from this share of the arms to the top and this many more. Sharing
    # calls by expected improvement instead named the best in 65% of runs on recorded results, against 70%.
    FIRST_FIELD, LAST_SPARE = 0.6, 0.5
    # An arm's place in the field goes by its mean plus this many standard deviations. 0 and 0.8 are a point worse.
    OPTIMISM = 0.4
    # Every arm first meets this many cases, if that takes at most a quarter of the budget.
    OPENING_CASES = 3
    # With no budget, the top goes this many times as far as its rivals. That saves a fifth of the calls.
    LEAD = 4


@dataclass(frozen=True)
class Plan:
    # How many pulls each arm should get, in fractions. None if no more are needed.
    pulls: Array | None
    sure: bool = False


@dataclass(frozen=True)
class ArmBudgets:
    """By arm: whether it may win, its pulls made or under way, and how many more it can have."""

    usable: Array
    given: Array
    room: Array
    # How much of the budget is gone, from 0 to 1, since the search began or was resumed.
    progress: float = 0.0


def _water_fill(given: Array, pace: Array, pulls: float) -> Array:
    """So many more pulls, to the arms with the least given/pace, until those are level."""
    order = np.argsort(given / pace)
    level = ((pulls + given[order].cumsum()) / pace[order].cumsum()).min()
    return np.asarray(np.maximum(level * pace - given, 0))


def searching_shares(posterior: Posterior, top: int, closed: Array) -> Array:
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
    log_worth = np.log(spread) - squares / max(squares.min(), 2)
    shares = np.exp(SearchConstants.GREED * (log_worth - log_worth.max()))
    return np.asarray(shares / shares.sum())


class Planner:
    def __init__(self, definition: Definition) -> None:
        self.settings = settings = definition.settings
        self.model, self.priors = reward_model(settings), ExperimentPrior(definition)
        self._definition = definition
        self._tie_order = random_stream(settings.seed, COORDINATOR, 2**34).permutation(len(definition.arms))
        self.top = settings.top or 1
        self.budget = settings.budget or settings.agents * settings.horizon

    def posterior(self, evidence: Evidence) -> Posterior:
        return self.model.posterior(evidence, self.priors.given(evidence))

    def ranking(self, evidence: Evidence, usable: Array) -> Array:
        """The usable arms that have been tried, best first."""
        posterior = self.posterior(evidence)
        if not len(arms := self._best_first(posterior.mean, usable & (evidence.pulls > 0))):
            return arms
        best = best_arm(self._definition, evidence, posterior, arms)
        return np.array([best, *arms[arms != best]])

    def _best_first(self, scores: Array, eligible: Array) -> Array:
        arms = self._tie_order[eligible[self._tie_order]]
        return np.asarray(arms[np.argsort(-scores[arms], kind="stable")])

    def step_size(self, spent: int, arms: int) -> float:
        return min(max(SearchConstants.GROWTH * spent, arms), self.budget / SearchConstants.FEWEST_STEPS)

    def plan(
        self,
        evidence: Evidence,
        standing: ArmBudgets,
        size: float,
        fit: PairedFit | None = None,
        sensitivity: SensitivityInputs | None = None,
    ) -> Plan:
        """About `size` pulls. With cases, `evidence` is the `fit`'s. Only simulated pulls leave no `sensitivity`."""
        usable, given, room = standing.usable, standing.given, standing.room
        posterior, made = self.posterior(evidence), fit.raw.pulls if fit else evidence.pulls
        # Every arm is tried before any is favoured.
        opening = min(SearchConstants.OPENING_CASES, max(self.budget // len(given) // 4, 1)) if fit else 1
        if (owed := np.clip(opening - given, 0, room) * usable).any():
            return Plan(owed)
        top, contenders = self._best_first(posterior.mean, usable & (made > 0))[: self.top], usable
        if 0 < len(top) == min(self.top, usable.sum()) and (self.settings.HasField("stop_at") or fit):
            contenders = usable & ~self._ruled_out(evidence, top, fit, sensitivity)
            if contenders.sum() == len(top):
                if (owed := np.clip(self._least_to_stop(top, usable) - given, 0, room) * usable).any():
                    return Plan(owed)
                if self.settings.HasField("stop_at"):
                    return Plan(None, sure=True)
        if not room[contenders].any():
            return Plan(None)
        beliefs = [posterior]
        if self.priors.from_family:  # Its prior guides only half the pulls, since it may be wrong.
            beliefs.append(self.model.posterior(evidence, fitted_priors(self.model, evidence)))
        if fit:
            plans = [self._abreast(belief, contenders, top, standing, size) for belief in beliefs]
        else:
            plans = [size * self._shares(belief, contenders, standing, made) for belief in beliefs]
        return Plan(np.minimum(np.mean(plans, axis=0), room))

    def _shares(self, posterior: Posterior, contenders: Array, standing: ArmBudgets, made: Array) -> Array:
        arms, shares = np.flatnonzero(contenders), np.zeros(len(made))
        # Calls that are under way will narrow the beliefs, whatever they show.
        coming: Any = (np.maximum(standing.given, 1) / np.maximum(made, 1))[arms]
        narrowed = posterior[arms].with_variance_floor().sharpened(coming)
        shares[arms] = searching_shares(narrowed, self.top, standing.room[arms] <= 0)
        return shares

    def _abreast(self, posterior: Posterior, contenders: Array, top: Array, standing: ArmBudgets, size: float) -> Array:
        """A field of arms goes through the cases side by side, and those that are behind catch up first.

        With a budget, the field narrows as in successive halving (Karnin, Koren and Somekh, 2013), but smoothly, and
        an arm that has left it comes back if the others turn out worse. Without, it is every contender.
        """
        field, pace = contenders & (standing.room > 0), np.ones(len(contenders))
        if self.settings.budget:
            first, last = SearchConstants.FIRST_FIELD * standing.usable.sum(), self.top + SearchConstants.LAST_SPARE
            width = max(round(first * (last / first) ** standing.progress), self.top + 1)
            promise = posterior.mean + SearchConstants.OPTIMISM * np.sqrt(posterior.variance)
            arms = self._best_first(promise, field)[:width]
        else:
            arms, pace[top] = np.flatnonzero(field), SearchConstants.LEAD
        pulls = np.zeros(len(field))
        pulls[arms] = _water_fill(standing.given[arms], pace[arms], size)
        return pulls

    def _ruled_out(
        self, evidence: Evidence, top: Array, fit: PairedFit | None, sensitivity: SensitivityInputs | None
    ) -> Array:
        """The arms that every arm of the top beats."""
        model, tolerance = self.model, self.settings.tolerance
        confidence = self.settings.stop_at or SearchConstants.CONTENDER_CONFIDENCE
        needed = threshold(confidence, (fit.raw if fit else evidence).pulls.sum())
        if sensitivity and fit:
            evidence = fit.cautious_evidence(top, sensitivity)
        elif sensitivity and isinstance(model, Gaussian):  # The test for bounded rewards allows for any in the range.
            reach = rare_outcomes(model, evidence.means, top, sensitivity)
            evidence = Evidence(evidence.pulls, evidence.total, np.maximum(evidence.m2, reach * reach))
        out = np.ones(len(evidence), bool)
        for chosen in top.tolist():
            ratios = log_likelihood_ratios(model, evidence, chosen, tolerance)
            out &= ratios > needed
            if fit and (out & (ratios < 10 * needed)).any():
                out &= ratios > needed * fit.misfit(chosen)
            if sensitivity and sensitivity.second_reading:
                ratios = log_likelihood_ratios(model, sensitivity.second_reading, chosen, tolerance)
                ratios[top] = np.inf
                out &= beaten_together(ratios, confidence)
        out[top] = False
        return out

    def _least_to_stop(self, top: Array, usable: Array) -> Array:
        """The pulls that each arm needs. Nothing but its own rewards tells how far a Gaussian arm's can stray."""
        least = np.zeros(len(usable))
        if self.settings.reward == "gaussian":
            each = SearchConstants.ALL_RIVALS_PULLS // max(usable.sum() - len(top), 1)
            least[:] = np.clip(each, SearchConstants.RIVAL_PULLS, SearchConstants.WINNER_PULLS)
            least[top] = SearchConstants.WINNER_PULLS
        return least
