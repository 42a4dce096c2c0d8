"""The result of an experiment with contexts.

Once the context tells anything, an arm's plain mean says as much of who was sent to it as of the arm. So each arm is
then reported by what it would earn if every visitor got it, as the regression has it.
"""

from typing import Any

import numpy as np

from brigand.common.live.context.encoding import Labels
from brigand.common.live.context.learning.blas import one_blas_thread
from brigand.common.live.context.learning.learner import ContextLearner
from brigand.common.live.context.learning.track_record import RecordConstants
from brigand.common.live.context.segments import ContextSample, RewardUncertainty, ScoreToReward
from brigand.common.results_builder import Estimates
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.reward_models import reward_model
from brigand.proto.experiment_pb2 import Definition


class VarianceInflation:
    # The posterior's variance is multiplied by these: for intervals, since the regression reaches to visitors that
    # an arm has seldom had; and for the chance of being best, since a result is also looked at again and again.
    INTERVALS, CHANCES = 2.0, 4.0
    DRAWS = 4_000


class Summary:
    """It copies all that it needs, so `estimates` is safe on any thread. `arms` are the learner's."""

    @one_blas_thread()
    def __init__(
        self,
        learner: ContextLearner,
        labels: Labels,
        definition: Definition,
        arms: list[str],
        uncertainty: RewardUncertainty,
    ) -> None:
        known, fit, model = learner.known, learner.fit, reward_model(definition.settings)
        sign = -1 if model.minimize else 1
        self._names, self._arms, self._in_play = definition.arms[:], arms, learner.in_play
        number_of = {name: number for number, name in enumerate(self._names)}
        self._numbers = np.array([number_of[arm] for arm in self._arms])
        self._units = ScoreToReward(sign * known.silence, sign, model.low, model.high)
        self.informative, self._weight = bool(known.record.evidence > RecordConstants.SOME_EVIDENCE), learner.weight

        audience = ContextSample(learner, labels, uncertainty)
        self.context = audience.facts(arms, self._units, adjusted=self.informative)
        self._scores, self._covariance = audience.arm_scores()
        self._noise, self._pulled = fit.noise, fit.counts > 0
        self._shares, self._policy_score = audience.shares()
        name_of = dict(zip(known.arms.tolist(), self._arms, strict=True))
        self.changes: list[dict[str, Any]] = [
            {
                "arm": name_of[key],
                "time": time,
                "before": self._units.reward(before),
                "after": self._units.reward(after),
            }
            for key, time, before, after in known.changes.tolist()
            if key in name_of
        ]

    def _by_number(self, values: Any, unknown: float) -> Array:
        """In the definition's order."""
        placed = np.full((len(self._names), *np.shape(values)[1:]), unknown)
        placed[self._numbers] = values
        return placed

    def estimates(self) -> Estimates:
        reach = 1.96 * np.sqrt(VarianceInflation.INTERVALS * self._covariance.diagonal())
        ends = np.sort(self._units.reward(np.column_stack([self._scores - reach, self._scores + reach])))
        spectrum, directions = np.linalg.eigh(VarianceInflation.CHANCES * self._covariance)
        noise = np.random.default_rng(0).standard_normal((VarianceInflation.DRAWS, len(spectrum))) * np.sqrt(
            spectrum.clip(0)
        )
        draws = (self._scores + noise @ directions.T)[:, : self._in_play]
        chances = np.bincount(draws.argmax(axis=1), minlength=len(spectrum)) / VarianceInflation.DRAWS
        leader = int(np.where(self._pulled, self._scores, -np.inf)[: self._in_play].argmax())
        means = np.where(self._pulled, self._units.reward(self._scores), np.nan)
        loss = float((draws.max(axis=1) - draws[:, leader]).mean())
        by_number = self._by_number(means, np.nan), self._by_number(ends, np.nan), self._by_number(chances, 0.0)
        return Estimates(int(self._numbers[leader]), *by_number, loss)

    def comparable(self) -> Evidence:
        """The evidence that would show as much, had all arms had the same visitors."""
        pulls = self._pulled * self._noise / (VarianceInflation.INTERVALS * self._covariance.diagonal())
        rows = pulls, pulls * np.array(self._units.reward(self._scores)), pulls * self._noise
        return Evidence(*(self._by_number(row, 0.0) for row in rows))

    def shares(self, plain: dict[str, float], floors: Array | None) -> dict[str, float]:
        """From the plain model's. `floors` are the least shares of the arms in play, or None after a stop."""
        if floors is None:
            return plain
        shares = floors + (1 - floors.sum()) * self._shares[: self._in_play]
        own = dict(zip(self._arms, shares.tolist(), strict=False))
        return {arm: (1 - self._weight) * share + self._weight * own.get(arm, 0.0) for arm, share in plain.items()}

    def facts(self, plain: dict[str, Any], floors: Array | None) -> dict[str, Any]:
        """What is laid over the plain model's facts."""
        facts: dict[str, Any] = {"context": self.context, "shares": self.shares(plain["shares"], floors)}
        if self.informative:
            facts["changes"] = self.changes
            if "control" in plain:
                # All that the context does not decide goes to visitors of every kind alike.
                traffic = np.array([facts["shares"][arm] for arm in self._arms])
                free = 0.0 if floors is None else self._weight * (1 - float(floors.sum()))
                score = free * self._policy_score + (traffic - free * self._shares) @ self._scores
                facts |= self._lifts(plain["control"], traffic, float(score))
        return facts

    def _lifts(self, control: str, traffic: Array, traffic_score: float) -> dict[str, Any]:
        """Of the present. `traffic` is each arm's share, and `traffic_score` what it all gets."""
        lifts: dict[str, Any] = dict.fromkeys(name for name in self._names if name != control)
        if control not in self._arms:
            return {"lift": lifts, "overall_lift": None}
        number, covariance = self._arms.index(control), VarianceInflation.INTERVALS * self._covariance
        base, doubt = self._units.reward(self._scores[number]), covariance[number, number]

        def lift(score: float, variance: float, shared: float) -> dict[str, Any] | None:
            """By the delta method, which holds only once the control's mean is well away from 0."""
            if not base:
                return None
            ratio = self._units.reward(score) / base
            estimate = (ratio - 1) * np.sign(base).item()
            reach = 1.96 * max(variance - 2 * ratio * shared + ratio**2 * doubt, 0) ** 0.5 / abs(base)
            known = base**2 > 16 * doubt
            return {
                "estimate": estimate,
                "interval": [float(estimate - reach), float(estimate + reach)] if known else None,
            }

        for arm in np.flatnonzero(self._pulled).tolist():
            if arm != number:
                lifts[self._arms[arm]] = lift(self._scores[arm], covariance[arm, arm], covariance[arm, number])
        return {
            "lift": lifts,
            "overall_lift": lift(
                traffic_score, float(traffic @ covariance @ traffic), float(traffic @ covariance[number])
            ),
        }
