"""How to share traffic: Thompson sampling over each arm's hypotheses, and not only over its likeliest."""

from functools import cache, cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from brigand.common.algorithms.thompson import thompson_allocation
from brigand.common.live.inference.beliefs import Beliefs
from brigand.common.live.inference.changepoints import Hypotheses
from brigand.common.stats.evidence import Array
from brigand.common.stats.priors import Priors


class Exploration:
    # A small chance that a neglected arm has become the best counts this many times, since finding that out pays for
    # long after. With 1, an arm that rises from 20% to 45% past a leader at 35% costs twice the regret.
    FAR, NEAR = 1.0, 0.5
    DOUBT, SMALL = 8.0, 0.003
    # Among more arms than this, only those with the most traffic are suspected of change.
    MOST_DOUBTED = 1024
    # Lists of up to this many arms are shared out by so many joint draws, which is ten times quicker than quadrature.
    SHORT_LIST, DRAWS, SHARPNESS = 128, 256, 1.25
    # In a list, an arm keeps the share that it has among all arms, up to this. That carries the doubt over.
    MOST_FLOOR = 0.01


@cache
def _normal_draws() -> Array:
    """Rows that are each the same quantiles in another order."""
    quantiles = ndtri((np.arange(Exploration.DRAWS) + 0.5) / Exploration.DRAWS)
    return np.random.default_rng(0).permuted(np.tile(quantiles, (4 * Exploration.SHORT_LIST, 1)), axis=1)


def with_doubt(
    shares: Array, chance: Array, centre: Array, width: Array, boost: float = 1.0, step: float = 1.0
) -> Array:
    """Mix `shares`, which suppose that each arm's first hypothesis is true, with what its others would give it.

    Rows are arms, and each hypothesis is a normal belief on an axis where more is better. To first order in the
    doubt, an arm is best under another hypothesis if it then beats the best of the other arms.
    """
    second, first = np.argsort(centre[:, 0] - width[:, 0])[-2:]
    rival = np.full(len(shares), first)
    rival[first] = second
    wins = ndtr((centre[:, 1:] - centre[rival, :1]) / np.hypot(width[:, 1:], width[rival, :1]))
    gained = (chance[:, 1:] * wins).sum(axis=1)
    reach = np.clip((centre[:, 1:] + width[:, 1:] - centre[rival, :1]) / (Exploration.FAR * step), 0, 1)
    far = (chance[:, 1:] * wins * reach**2).sum(axis=1)
    mixed = chance[:, 0] * shares + gained * Exploration.NEAR + far * (boost - 1) / (1 + far / Exploration.SMALL)
    mixed[first] = (chance[first, 0] + gained[first]) * shares[first]
    mixed[second] += max(shares[first] - mixed[first], 0)
    return np.asarray(mixed / mixed.sum())


class Allocation:
    """The shares that follow from some beliefs, in the definition's order. `active` numbers the arms in play."""

    def __init__(self, beliefs: Beliefs, priors: Priors, slots: Array, active: Array) -> None:
        scale, present = beliefs.scale, beliefs.present
        self._model, self._turn = scale.model, int(beliefs.decisions)
        worth, m2 = present.worth, present.m2
        if coupled := len(beliefs.pairs):
            joint = beliefs.joint_precision(present.mean, worth, Hypotheses(*beliefs.hypotheses).paired[:, 0])
            leader = slots[active[(scale.sign * present.mean[slots[active]]).argmax()]]
            worth = np.clip(_against(joint, leader) / scale.slope(present.mean), np.minimum(worth, 2), worth)
            m2 = m2 * np.maximum(worth - 1, 0) / np.maximum(present.worth - 1, 1e-300)
        self.evidence = scale.evidence(present.mean, worth, m2)[slots]
        self.priors = priors.given(self.evidence)
        if scale.linear and scale.unit != 1 and self.priors is not None and self.priors.learned:
            self.priors = None  # It is in another unit.

        self.shares, self._joint = np.zeros(len(slots)), None
        self.shares[active] = self._thompson(active)
        if coupled:
            information = scale.information(present.mean, present.noise)
            sharpness = np.sqrt(information / scale.slope(present.mean))
            joint = (joint * np.outer(sharpness, sharpness))[np.ix_(slots, slots)]
            self._joint = self._joint_draws(
                joint, scale.sign * scale.link(present.mean)[slots], (worth * information)[slots]
            )
            self.shares[active] = self.among(active)
        if len(active) > 1 and beliefs.watching:
            if len(active) > Exploration.MOST_DOUBTED:
                active = active[np.argsort(-self.shares[active])[: Exploration.MOST_DOUBTED]]
            held, bells = self.shares[active].sum(), beliefs.bells(slots[active])
            self.shares[active] = held * with_doubt(self.shares[active] / held, *bells, Exploration.DOUBT, present.step)

    def _thompson(self, arms: Array) -> Array:
        if len(arms) == len(self.evidence):
            return thompson_allocation(self._model, self.evidence, self.priors)
        return thompson_allocation(self._model, self.evidence[arms], None if self.priors is None else self.priors[arms])

    @cached_property
    def means(self) -> Array:
        """As scores: more is better."""
        return self._model.posterior(self.evidence, self.priors).mean

    @cached_property
    def _bells(self) -> tuple[Array, Array]:
        return self._model.posterior(self.evidence, self.priors).with_variance_floor().location_scale()

    def _joint_draws(self, precision: Array, centre: Array, alone: Array) -> Array:
        """Rows of draws from the joint evidence and the priors. `alone` is each arm's precision without its prior."""
        with_prior, width = self._bells
        covariance = np.linalg.inv(precision + np.diag(np.maximum(1 / width**2 - alone, 0)))
        centre = centre + covariance @ ((with_prior - centre) * np.maximum(1 / width**2, alone))
        variances, axes = np.linalg.eigh(covariance / Exploration.SHARPNESS)
        noise = _normal_draws()[self._turn % Exploration.SHORT_LIST :][: len(centre)]
        return np.asarray(centre[:, None] + (axes * np.sqrt(np.abs(variances))) @ noise)

    def among(self, arms: Array) -> Array:
        """The shares if only these may be chosen."""
        if self._joint is not None:
            shares = np.bincount(self._joint[arms].argmax(axis=0), None, len(arms)) / Exploration.DRAWS
        elif len(arms) <= Exploration.SHORT_LIST:
            (centre, width), self._turn = self._bells, (self._turn + 37) % (3 * Exploration.SHORT_LIST)
            noise = _normal_draws()[self._turn : self._turn + len(arms)].T
            best = (centre[arms] + noise * (width[arms] / Exploration.SHARPNESS**0.5)).argmax(axis=1)
            shares = np.bincount(best, None, len(arms)) / Exploration.DRAWS
        else:
            shares = self._thompson(arms)
        shares = np.maximum(shares, np.minimum(self.shares[arms], Exploration.MOST_FLOOR))
        return np.asarray(shares / shares.sum())


def _against(precision: Array, leader: int) -> Array:
    """Precisions for independent beliefs under which each arm's difference from the leader is as unsure as it is."""
    covariance, own = np.linalg.inv(precision), 1 / precision[leader, leader]
    apart = covariance.diagonal() + covariance[leader, leader] - 2 * covariance[leader]
    return np.asarray(1 / np.maximum(apart - own, own * 1e-9))
