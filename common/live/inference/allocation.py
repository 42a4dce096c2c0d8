"""How to share traffic: Thompson sampling over each arm's hypotheses, and not only over its likeliest."""

from functools import cache, cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from brigand.common.algorithms.thompson import thompson_allocation
from brigand.common.live.inference.beliefs import Beliefs
from brigand.common.live.inference.changepoints import Hypotheses
from brigand.common.stats.evidence import Array
from brigand.common.stats.priors import ExperimentPrior


class ExplorationConstants:
    # Finding a large rise pays for long after and takes few pulls, and ruling out a small one takes very many. So the
    # chance that a neglected arm has become the best counts from NEAR times, if it would only just be, to FAR times,
    # if it might be by a natural step. As that chance passes SMALL, it counts for what it is. With FAR at 2, a rise
    # from 20% to 45% past a leader at 35% takes twice as long to find. With NEAR at 8, steady arms cost 60% more.
    NEAR, FAR, SMALL = 0.5, 10.0, 0.003
    # A young experiment may not last long enough for that to pay, so FAR is a quarter in force at this age.
    YOUTH = 50_000
    # This many arms, with the most traffic or doubt, are always suspected of change. The rest take turns, as many
    # at a time, and get in their turn what they would have had meanwhile.
    ALWAYS_DOUBTED = 256
    # A list is shared out by this many joint draws, which is ten times quicker than quadrature, and as sharpened.
    DRAWS, SHARPNESS = 256, 1.25
    # Up to this many arms have independent draws.
    ROWS = 2048
    # In a list, an arm keeps the share that it has among all arms, up to this, and all that it has for being in doubt.
    MOST_FLOOR = 0.01


@cache
def _normal_draws() -> Array:
    """Rows that are each the same quantiles in another order."""
    quantiles = ndtri((np.arange(ExplorationConstants.DRAWS) + 0.5) / ExplorationConstants.DRAWS).astype(np.float32)
    return np.random.default_rng(0).permuted(np.tile(quantiles, (ExplorationConstants.ROWS, 1)), axis=1)


def with_doubt(shares: Array, chance: Array, centre: Array, width: Array, step: float = 0, boost: float = 0) -> Array:
    """Mix `shares`, which suppose that each arm's first hypothesis is true, with what its others would give it.

    Columns are arms, and each hypothesis is a normal belief on an axis where more is better. To first order in the
    doubt, an arm is best under another hypothesis if it then beats the best of the other arms. Given the axis's
    natural `step`, these chances are weighted for exploring, those of a large rise by `boost` more.
    """
    second, first = np.argpartition(centre[0] - width[0], -2)[-2:]
    rival = np.full(len(shares), first)
    rival[first] = second
    lead = centre[1:] - centre[0, rival]
    wins = chance[1:] * ndtr(lead / np.sqrt(width[1:] ** 2 + width[0, rival] ** 2))
    gained = explored = wins.sum(axis=0)
    if step:
        far = (wins * np.minimum(np.maximum((lead + width[1:]) / step, 0), 1) ** 2).sum(axis=0)
        explored = ExplorationConstants.NEAR * gained + far * boost / (1 + far / ExplorationConstants.SMALL)
    mixed = chance[0] * shares + explored
    mixed[first] = (chance[0, first] + gained[first]) * shares[first]
    mixed[second] += max(shares[first] - mixed[first], 0)
    return np.asarray(mixed / mixed.sum())


def prizes(beliefs: Beliefs, slots: Array, extremes: tuple[float, float]) -> tuple[float, float]:
    """How far the worst and the best reward lie beyond what the arms' means and noise account for, in scores."""
    scale, present = beliefs.scale, beliefs.present
    if not scale.linear:
        return 0.0, 0.0
    # Where rewards begin at exactly 0, as revenue does, the noise itself is made of such prizes.
    usual = (1 if 0 in extremes else 4) * np.sqrt(present.noise[slots])
    below = max(float((present.mean[slots] - usual).min()) - extremes[0] / scale.unit, 0)
    above = max(extremes[1] / scale.unit - float((present.mean[slots] + usual).max()), 0)
    return (below, above) if scale.sign > 0 else (above, below)


class Allocation:
    """The shares that follow from some beliefs, in the definition's order. `active` numbers the arms in play."""

    def __init__(
        self, beliefs: Beliefs, priors: ExperimentPrior, slots: Array, active: Array, extremes: tuple[float, float]
    ) -> None:
        scale, present = beliefs.scale, beliefs.present
        self._model, self._turn, self._lists = scale.model, int(beliefs.decisions), 0
        worth, m2 = present.worth, present.m2
        if coupled := len(beliefs.pairs):
            joint = beliefs.joint_precision(present.mean, worth, Hypotheses(*beliefs.hypotheses).paired[0])
            leader = slots[active[(scale.sign * present.mean[slots[active]]).argmax()]]
            worth = np.clip(_against(joint, leader) / scale.slope(present.mean), np.minimum(worth, 2), worth)
            m2 = m2 * np.maximum(worth - 1, 0) / np.maximum(present.worth - 1, 1e-300)
        self.evidence = scale.evidence(present.mean, worth, m2)[slots]
        self.priors = priors.given(self.evidence)
        if scale.linear and scale.unit != 1 and self.priors is not None and self.priors.learned:
            self.priors = None  # It is in another unit.

        self.shares, self._draws = np.zeros(len(slots)), np.zeros(0)
        self.shares[active] = self._thompson(active)
        if coupled:
            information = scale.information(present.mean, present.noise)
            sharpness = np.sqrt(information / scale.slope(present.mean))
            joint = (joint * np.outer(sharpness, sharpness))[np.ix_(slots, slots)]
            self._draws = self._joint_draws(
                joint, scale.sign * scale.link(present.mean)[slots], (worth * information)[slots]
            )
            self.shares[active] = self._counted(
                self._draws[active], np.minimum(self.shares[active], ExplorationConstants.MOST_FLOOR)
            )
        undoubted = self.shares.copy()
        if len(active) > 1 and present.watching:
            self._add_doubt(beliefs, slots, active)
        if scale.linear and len(active) > 1:
            self._seek_prizes(beliefs, slots, active, extremes)
        self._floors = np.maximum(np.minimum(self.shares, ExplorationConstants.MOST_FLOOR), self.shares - undoubted)

    def _add_doubt(self, beliefs: Beliefs, slots: Array, arms: Array) -> None:
        always = ExplorationConstants.ALWAYS_DOUBTED
        if (turns := (len(arms) - 1) // always) > 1:
            doubt = 1 - Hypotheses(*beliefs.hypotheses).chance[0, slots[arms]]
            first = np.argpartition(-self.shares[arms] - doubt, always)[:always]
            turn = np.random.default_rng(self._turn).integers(turns)
            arms = np.concatenate([arms[first], np.delete(arms, first)[turn::turns]])
        held, (chance, centre, width) = self.shares[arms].sum() + 1e-300, beliefs.outlook(slots[arms])
        chance[1:, always:] *= max(turns, 1)
        boost = ExplorationConstants.FAR * (beliefs.decisions / (beliefs.decisions + ExplorationConstants.YOUTH)) ** 2
        self.shares[arms] = held * with_doubt(
            self.shares[arms] / held, chance, centre, width, beliefs.present.step, boost
        )

    def _seek_prizes(self, beliefs: Beliefs, slots: Array, arms: Array, extremes: tuple[float, float]) -> None:
        """Where rewards are rare and large, an arm may be behind only because it has yet to have its own.

        The chance that it lacks x prizes is taken to be 1 / (1 + x), and 1 + k times less once it has had k.
        """
        pulled = arms[self.evidence.pulls[arms] > 0]
        if not len(pulled) or not (prize := prizes(beliefs, slots[pulled], extremes)[1]):
            return
        scores, pulls = self.means[arms], self.evidence.pulls[arms]
        had = self.prizes_had(beliefs, slots, extremes)[arms]
        lacking = pulls * (scores.max() - scores) / prize
        mixed = np.maximum(self.shares[arms], (lacking > 0) / (1 + lacking) / (1 + had) / (len(arms) - 1))
        self.shares[arms] = mixed / mixed.sum()

    def prizes_had(self, beliefs: Beliefs, slots: Array, extremes: tuple[float, float]) -> Array:
        """About how many of each arm's rewards were above the worst: n · mean² / variance, if those are rare."""
        above_worst = self.means - min(beliefs.scale.sign * end / beliefs.scale.unit for end in extremes)
        deviations = np.minimum(np.abs(above_worst) / np.sqrt(beliefs.present.noise[slots]), 1e100)
        return np.asarray(self.evidence.pulls * deviations**2)

    def _thompson(self, arms: Array) -> Array:
        if len(arms) == len(self.evidence):
            return thompson_allocation(self._model, self.evidence, self.priors)
        return thompson_allocation(self._model, self.evidence[arms], None if self.priors is None else self.priors[arms])

    @cached_property
    def means(self) -> Array:
        """As scores: more is better."""
        return self._model.posterior(self.evidence, self.priors).mean

    @cached_property
    def _normals(self) -> tuple[Array, Array]:
        """Each arm's centre and width on the link."""
        return self._model.posterior(self.evidence, self.priors).with_variance_floor().location_scale()

    def _joint_draws(self, precision: Array, centre: Array, alone: Array) -> Array:
        """Rows of draws from the joint evidence and the priors. `alone` is each arm's precision without its prior."""
        with_prior, width = self._normals
        covariance = np.linalg.inv(precision + np.diag(np.maximum(1 / width**2 - alone, 0)))
        centre = centre + covariance @ ((with_prior - centre) * np.maximum(1 / width**2, alone))
        variances, axes = np.linalg.eigh(covariance / ExplorationConstants.SHARPNESS)
        noise = self._noise(np.arange(len(centre)))
        return np.asarray(centre[:, None] + (axes * np.sqrt(np.abs(variances))) @ noise)

    def _noise(self, arms: Array) -> Array:
        return np.asarray(_normal_draws()[(arms + self._turn) % ExplorationConstants.ROWS])

    def _independent_draws(self, arms: Array) -> Array:
        centre, width = (row[arms, None] for row in self._normals)
        return np.asarray(centre - centre.max() + self._noise(arms) * (width / ExplorationConstants.SHARPNESS**0.5))

    def among(self, arms: Array) -> Array:
        """The shares if only these may be chosen."""
        if len(arms) > ExplorationConstants.ROWS:
            return self._thompson(arms)
        self._lists += 1
        # Drawing for one list costs as much as for about 50 more arms.
        if not len(self._draws) and self._lists * (len(arms) + 50) > len(self.shares) <= ExplorationConstants.ROWS:
            self._draws = self._independent_draws(np.arange(len(self.shares)))
        draws = self._draws.take(arms, axis=0) if len(self._draws) else self._independent_draws(arms)
        return self._counted(draws, self._floors[arms])

    @staticmethod
    def _counted(draws: Array, floors: Array) -> Array:
        shares = np.maximum(np.bincount(draws.argmax(axis=0), None, len(draws)) / ExplorationConstants.DRAWS, floors)
        return np.asarray(shares / shares.sum())


def _against(precision: Array, leader: int) -> Array:
    """Precisions for independent beliefs under which each arm's difference from the leader is as unsure as it is."""
    covariance, own = np.linalg.inv(precision), 1 / precision[leader, leader]
    apart = covariance.diagonal() + covariance[leader, leader] - 2 * covariance[leader]
    return np.asarray(1 / np.maximum(apart - own, own * 1e-9))
