"""What the result says of contexts, worked out on a sample of recent visitors."""

from functools import cache
from typing import Any, NamedTuple, TypedDict

import numpy as np

from brigand.common.live.context.encoding import ELIGIBLE, MAX_NUMBER, Labels, eligible_value, unpack
from brigand.common.live.context.learning import regression
from brigand.common.live.context.learning.basis import ABSENT, KERNEL
from brigand.common.live.context.learning.learner import ContextLearner
from brigand.common.stats.evidence import Array


class ReportConstants:
    VISITORS, SHARES_VISITORS = 1_000, 250
    # A feature matters if its worth is this many standard errors, and this share of the gain of all features together.
    # One that shows only together with others has no test of its own, and so needs more.
    WORTH_ERRORS, JOINT_WORTH_ERRORS, LEAST_SHARE = 2.75, 4.0, 0.02
    # The chance that any test of an interaction is ever passed by luck.
    FALSE_NAMING = 0.02
    # The standard errors from the gain to the top of its interval.
    HOPE = 2.8
    # Variances allow for so many of the largest reward, and take this share of what is still to come as an error.
    PRIZES, LATE = 4.0, 0.5
    # The share of the level's variance that they allow for, where it is not followed and where it is. A gain needs more
    # than an arm's mean, since it is of whichever arms chance has put ahead.
    WANDER_OF_MEANS, WANDER_OF_GAINS = (0.25, 0.0), (3.0, 0.1)
    # Kinds of visitor are told apart by this many features, and a number by so many ranges of about equal traffic.
    KINDS, KIND_FEATURES, RANGES = 12, 2, 3


class RewardUncertainty(NamedTuple):
    # How far apart the least and the greatest reward have been.
    prize: float
    # As `ContextPolicy` has it.
    tail: float
    # For each arm, the rewards that may be still to come, over those that have.
    to_come: Array
    # Whether what came before is moved to the present level.
    levelled: bool
    bounded: bool


class ScoreToReward(NamedTuple):
    """reward = origin + sign · score."""

    origin: float
    sign: int
    low: float
    high: float

    def reward(self, score: Any) -> Any:
        return np.clip(self.origin + self.sign * score, self.low, self.high).tolist()


class PersonalizationLift(TypedDict):
    estimate: float
    interval: list[float]


class Segment(TypedDict):
    # A category's value, a number's range in words, or None where the feature is missing.
    features: dict[str, str | None]
    share: float
    arm: str
    mean: float


class ContextReport(TypedDict):
    # Those that matter, most first: how much worse a decision would be if the feature were another visitor's.
    features: dict[str, float]
    kinds: list[Segment]
    best_single_arm: str
    # For each decision: of the leading arm for each visitor, over the best single arm that the visitor may see.
    gain: PersonalizationLift
    # Whether the result's means, intervals, chances and lifts are those of the present, had every visitor got the arm.
    adjusted: bool


class ContextSample:
    """Recent visitors, with what each arm is expected to score for each of them."""

    def __init__(self, learner: ContextLearner, labels: Labels, uncertainty: RewardUncertainty) -> None:
        self._known, self._fit = known, fit = learner.known, learner.fit
        self._learner, self._labels, self._uncertainty = learner, labels, uncertainty
        sample, visits = known.sample, known.sample.visits() + 1e-9
        self._drawn = drawn = (visits.cumsum() / visits.sum()).searchsorted(
            (np.arange(ReportConstants.VISITORS) + 0.5) / ReportConstants.VISITORS
        )
        self._visits = max(float(visits.sum()), 1)
        owners, entries = sample.entries
        listed = entries["feature"] == ELIGIBLE
        eligible = np.zeros((len(sample.contexts), len(known.arms)), bool)
        matches = entries["value"][listed, None] == np.array([eligible_value(arm) for arm in known.arms.tolist()])
        np.logical_or.at(eligible, owners[listed], matches)
        eligible[:, learner.in_play :] = False
        eligible[~eligible.any(axis=1), : learner.in_play] = True
        self.eligible = eligible[drawn]
        self._readings = known.basis.readings(sample)[drawn]
        self.columns = known.basis.columns_of(self._readings)
        self.scores = self.columns @ fit.weights.T
        # For variances: each visitor's columns, enlarged where rewards are noisier than usual.
        self._noisy = self.columns * np.sqrt(np.maximum(self.columns @ known.record.noisiness(fit), 1))[:, None]
        self._leaders = self._best(self.scores)

    def arm_scores(self) -> tuple[Array, Array]:
        """What each arm would score if every visitor got it, and the covariance of that."""
        usual = np.tile(self._noisy.mean(axis=0), (len(self._known.arms), 1))
        deviations = self.scores - self.scores.mean(axis=0)
        sampling = deviations.T @ deviations / len(deviations) / self._visits
        covariance = self._covariance(usual, ReportConstants.WANDER_OF_MEANS, prize=self._uncertainty.prize)
        return self.scores.mean(axis=0), covariance + sampling

    def shares(self) -> tuple[Array, float]:
        """Each arm's mean probability, and the mean score that the policy gets."""
        shares, sample = np.zeros(len(self._known.arms)), self._known.sample
        policy, score = self._learner.policy(self._uncertainty.tail), 0.0
        for visitor in range(0, ReportConstants.VISITORS, ReportConstants.VISITORS // ReportConstants.SHARES_VISITORS):
            arms = np.flatnonzero(self.eligible[visitor])
            odds = np.array(policy.odds(unpack(sample.contexts[self._drawn[visitor]]), arms.tolist()))
            shares[arms] += odds / odds.sum()
            score += odds @ self.scores[visitor, arms] / odds.sum()
        return shares / shares.sum(), float(score / shares.sum())

    def facts(self, arms: list[str], units: ScoreToReward, *, adjusted: bool) -> ContextReport:
        """No feature is said to matter unless the result is `adjusted`, and the gain's interval lies above 0."""
        overall, span = self.scores.mean(axis=0), units.high - units.low
        single = self._best(overall)
        gain, error = self._gain(self._leaders, single)
        # The fit leans toward no gain, and the true leaders may be arms that only seem to trail.
        hoped, hoped_error = self._gain(self._challengers(single), single)
        low = gain - 1.96 * error
        high = max(gain + ReportConstants.HOPE * error, hoped + ReportConstants.HOPE * hoped_error)
        worths = self._worths(gain) if adjusted and low > 0 else {}
        return {
            "features": {self._label(feature): worth for feature, worth in worths.items()},
            "kinds": self._kinds(list(worths)[: ReportConstants.KIND_FEATURES], arms, units) if worths else [],
            "best_single_arm": arms[overall[: self._learner.in_play].argmax()],
            "gain": {"estimate": gain, "interval": [max(low, -span), min(high, span)]},
            "adjusted": adjusted,
        }

    def _covariance(self, columns: Array, wander_shares: tuple[float, float], *, prize: float) -> Array:
        """As `Fit.covariance`, but allowing for rare large rewards, late ones, and a level that wanders."""
        fit = self._fit
        covariance = fit.covariance(columns)
        variances = covariance.diagonal()
        # One reward moves a mean by prize / n, and n is noise / variance. Context and noise account for the rest, but
        # not for a tail: an outlier that the fit has taken for the context's doing is still one.
        beyond = np.maximum(prize - np.ptp(self.scores) - 4 * np.sqrt(fit.noise), self._uncertainty.tail / 2)
        prizes = np.minimum(ReportConstants.PRIZES * beyond * variances / fit.noise, beyond / 2)
        late = self._uncertainty.to_come * np.vecdot(columns, fit.weights) * ReportConstants.LATE
        wander = fit.noise * (self._known.record.wander_variances @ np.square([columns[:, 0], columns @ fit.level]))
        wander *= wander_shares[self._uncertainty.levelled]
        return np.asarray(covariance + np.diag(prizes**2 + late**2 + wander))

    def _best(self, scores: Array) -> Array:
        return np.asarray(np.where(self.eligible, scores, -np.inf).argmax(axis=1))

    def _challengers(self, rivals: Array) -> Array:
        """For each visitor, the best arm if all doubts were settled against this rival."""
        deviations = np.array([np.linalg.norm(self._noisy @ root.T, axis=1) for root in self._fit.roots]).T
        deviations *= 1 + self._uncertainty.tail * deviations / self._fit.noise
        deviations += ReportConstants.LATE * self._uncertainty.to_come * np.abs(self.scores)
        deviations[np.arange(len(rivals)), rivals] *= -1
        return self._best(self.scores + ReportConstants.HOPE * deviations)

    def _gain(self, leaders: Array, rivals: Array) -> tuple[float, float]:
        """Of some arms over others, one of each for each visitor; and its standard error."""
        arms = np.arange(len(self._known.arms))[:, None]
        contrast = ((arms == leaders) * 1.0 - (arms == rivals)) @ self._noisy / len(rivals)
        visitors = np.arange(len(rivals))
        gains = self.scores[visitors, leaders] - self.scores[visitors, rivals]
        # Bounded rewards hide no prize, and an arm that always fails is tried too seldom to rule one out.
        covariance = self._covariance(
            contrast, ReportConstants.WANDER_OF_GAINS, prize=self._uncertainty.prize * (not self._uncertainty.bounded)
        )
        return float(gains.mean()), float(np.sqrt(covariance.sum() + gains.var() / self._visits))

    def _worths(self, gain: float) -> dict[int, float]:
        """Permutation importance (Breiman, 2001), in score lost by the choice of arm.

        A worth is of whichever arms chance has put ahead, so a feature must also be shown to interact with the arm. The
        test is a Bayes factor, which by Ville's inequality ever reaches k by luck with a chance of 1 / k.
        """
        known, basis, worths = self._known, self._known.basis, {}
        features = sorted(set(basis.ramps["feature"].tolist()) - {ELIGIBLE})
        others = self._readings[np.random.default_rng(0).permutation(len(self._readings))]

        @cache
        def log_likelihood(*interacting: int) -> float:
            return regression.fit(known.sums, basis.groups, known.spreads, interacting)[0].log_likelihood

        def interacts(group: int) -> bool:
            least = np.log((len(features) + 1) / ReportConstants.FALSE_NAMING)
            return bool(log_likelihood(group) - log_likelihood() > least)

        for feature in features:
            readings, slots = self._readings.copy(), basis.slot_of_ramp[basis.ramps["feature"] == feature]
            readings[:, slots] = others[:, slots]
            worth, error = self._gain(self._leaders, self._best(basis.columns_of(readings) @ self._fit.weights.T))
            if worth > max(ReportConstants.WORTH_ERRORS * error, ReportConstants.LEAST_SHARE * gain) and (
                (worth > ReportConstants.JOINT_WORTH_ERRORS * error and interacts(KERNEL)) or interacts(feature)
            ):
                worths[feature] = worth
        return dict(sorted(worths.items(), key=lambda item: -item[1]))

    def _kinds(self, features: list[int], arms: list[str], units: ScoreToReward) -> list[Segment]:
        members: dict[tuple[str | None, ...], list[int]] = {}
        for visitor, values in enumerate(zip(*map(self._values, features), strict=True)):
            members.setdefault(values, []).append(visitor)
        kinds: list[Segment] = []
        for values, visitors in sorted(members.items(), key=lambda item: -len(item[1]))[: ReportConstants.KINDS]:
            arm = int(np.bincount(self._leaders[visitors]).argmax())
            described = dict(zip(map(self._label, features), values, strict=True))
            mean = units.reward(self.scores[visitors, arm][self.eligible[visitors, arm]].mean())
            kinds.append(
                {"features": described, "share": len(visitors) / len(self.scores), "arm": arms[arm], "mean": mean}
            )
        return kinds

    def _values(self, feature: int) -> list[str | None]:
        """Each visitor's, in words."""
        basis = self._known.basis
        readings = self._readings[:, basis.slot_of_ramp[basis.ramps["feature"] == feature]].max(axis=1)
        present = readings > ABSENT
        if feature % 2 or not present.any():
            return [self._label(int(value)) if abs(value) < MAX_NUMBER else None for value in readings.tolist()]
        numbers = readings[present]
        if len(distinct := np.unique(numbers)) <= 2 * ReportConstants.RANGES:
            starts = distinct
        else:
            starts = np.unique(
                np.quantile(numbers, np.arange(ReportConstants.RANGES) / ReportConstants.RANGES, method="lower")
            )
        ranges = starts.searchsorted(readings, side="right") - 1
        ends = [numbers[ranges[present] == number].max() for number in range(len(starts))]
        words = [
            _number(start) + (f" to {_number(end)}" if end > start else "")
            for start, end in zip(starts, ends, strict=True)
        ]
        return [words[number] if number >= 0 else None for number in ranges.tolist()]

    def _label(self, key: int) -> str:
        return self._labels.get(key, f"#{key:x}")


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1_000 <= abs(value) < 1e15 else f"{value:.4g}"
