"""`central` on short drawn tasks: exact Thompson sampling, pull by pull, with all runs advancing as one array.

Regret differs so much from one draw of γ to the next that a figure needs thousands of runs, which one at a time
would take an hour.
"""

from typing import Protocol

import numpy as np

from brigand.common.algorithms.meta_ts import BetaHierarchy, GaussianHierarchy
from brigand.common.results import Result
from brigand.common.results_builder import build_result
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.random_streams import FAMILY, random_stream
from brigand.lab.aggregation import by_task
from brigand.lab.meta_ts.drawn_tasks import LOCKSTEP_STREAM, draw, hierarchy_of
from brigand.proto.experiment_pb2 import Definition

# In a longer task, the plain sampler's growing batches are quicker than single pulls.
MOST_PULLS = 2_000
# Runs × tasks × arms in one job.
MOST_MEANS = 10**6


def suits(template: Definition) -> bool:
    settings = template.settings
    return settings.algorithm == "central" and settings.agents * settings.horizon <= MOST_PULLS


def blocks(template: Definition, tasks: int, runs: int) -> list[range]:
    size = min(max(MOST_MEANS // (tasks * len(template.arms)), 1), 1_000)
    return [range(first, min(first + size, runs)) for first in range(0, runs, size)]


class _Learners(Protocol):
    """One for each run. Arrays have a row for each."""

    def begin(self) -> None: ...

    def sample(self, pulls: Array, totals: Array) -> Array:
        """A draw from the posterior of the arms' means, or of something that orders them alike."""

    def pull(self, arms: Array, means: Array, pulls: Array, totals: Array) -> Array:
        """The rewards. The other arguments are those of the arms pulled, before this pull."""

    def end(self, pulls: Array, totals: Array) -> Array:
        """Learn from the task, and return its posterior means."""


class _Gaussian:
    def __init__(self, hierarchy: GaussianHierarchy, method: str, gammas: Array, rng: np.random.Generator) -> None:
        self._hierarchy, self._method, self._rng = hierarchy, method, rng
        self._gamma, self._gamma_variance, self._terms = gammas, np.zeros(gammas.shape), np.zeros((2, *gammas.shape))

    def begin(self) -> None:
        belief = self._hierarchy.meta_posterior(self._terms)
        if self._method == "meta-ts":
            self._gamma = belief.draw(self._rng)
        elif self._method != "oracle":
            self._gamma, self._gamma_variance = belief

    def sample(self, pulls: Array, totals: Array) -> Array:
        return self._hierarchy.posterior(self._gamma, pulls, totals, self._gamma_variance).draw(self._rng)

    def pull(self, arms: Array, means: Array, pulls: Array, totals: Array) -> Array:
        return np.asarray(means + self._hierarchy.sigma * self._rng.standard_normal(len(means)))

    def end(self, pulls: Array, totals: Array) -> Array:
        if self._method != "none":
            self._terms += self._hierarchy.term(pulls, totals)
        return self._hierarchy.posterior(self._gamma, pulls, totals, self._gamma_variance).mean


class _Bernoulli:
    def __init__(self, hierarchy: BetaHierarchy, method: str, gammas: Array, rng: np.random.Generator) -> None:
        self._hierarchy, self._method, self._rng, self._gamma = hierarchy, method, rng, gammas
        # Each candidate's log-likelihood: the sum, over the rewards so far, of ln P(reward | the earlier ones).
        self._fit = np.zeros((len(gammas), len(hierarchy.log_q)))

    def _draw_gamma(self) -> None:
        """The largest of the log-chances plus Gumbel noise is a draw from those chances."""
        self._gamma = (self._hierarchy.log_q + self._fit + self._rng.gumbel(size=self._fit.shape)).argmax(axis=1)

    def begin(self) -> None:
        if self._method == "none":
            self._fit[:] = 0
        elif self._method == "meta-ts":
            self._draw_gamma()

    def sample(self, pulls: Array, totals: Array) -> Array:
        if self._method in ("ada-ts", "none"):
            self._draw_gamma()
        return self._hierarchy.sample(self._gamma, pulls, totals, self._rng)

    def pull(self, arms: Array, means: Array, pulls: Array, totals: Array) -> Array:
        won, columns = self._rng.random(len(means)) < means, arms % self._hierarchy.alpha.shape[1]
        alpha, beta = self._hierarchy.alpha[:, columns] + totals, self._hierarchy.beta[:, columns] + (pulls - totals)
        self._fit += np.log(np.where(won, alpha, beta) / (alpha + beta)).T
        return np.asarray(won)

    def end(self, pulls: Array, totals: Array) -> Array:
        alpha, beta = self._hierarchy.posterior(self._gamma, pulls, totals)
        return np.asarray(alpha / (alpha + beta))


def play_runs(template: Definition, tasks: int, method: str, runs: range) -> list[Result]:
    settings, hierarchy, names = template.settings, hierarchy_of(template), template.arms[:]
    gammas, all_means = map(np.array, zip(*(draw(template, tasks, run) for run in runs), strict=True))
    rng = random_stream((settings.seed + runs[0]) % 2**63, FAMILY, LOCKSTEP_STREAM)
    learners: _Learners = (
        _Gaussian(hierarchy, method, gammas, rng)
        if isinstance(hierarchy, GaussianHierarchy)
        else _Bernoulli(hierarchy, method, gammas, rng)
    )
    steps, rows, sign = (
        settings.agents * settings.horizon,
        np.arange(len(runs)),
        -1 if settings.goal == "minimize" else 1,
    )
    low, high = settings.reward_range or (0, 1)
    regrets, found = np.zeros((2, len(runs), tasks))
    all_pulls = np.zeros((len(runs), len(names)))
    for task, means in enumerate(all_means.swapaxes(0, 1)):
        pulls, totals = np.zeros((2, *means.shape))
        learners.begin()
        for _ in range(steps):
            at = rows, (sign * learners.sample(pulls, totals)).argmax(axis=1)
            totals[at] += learners.pull(at[1], means[at], pulls[at], totals[at])
            pulls[at] += 1
        leaders = np.where(pulls > 0, sign * learners.end(pulls, totals), -np.inf).argmax(axis=1)
        gaps = (high - low) * ((sign * means).max(axis=1, keepdims=True) - sign * means)
        regrets[:, task], found[:, task] = (pulls * gaps).sum(axis=1), gaps[rows, leaders] == 0
        all_pulls += pulls

    # The fleet would have to call a central sampler for every pull.
    shared = {"rounds": tasks * settings.horizon, "messages": 2 * tasks * steps, "spent": tasks * steps}
    shared |= {"best_lost": 0}
    results = []
    for row, run in enumerate(runs):
        facts = shared | by_task([steps] * tasks, regrets[row].tolist()) | {"ending": "horizon"}
        facts |= {"seed": (settings.seed + run) % 2**63, "best_arm": names[leaders[row]]}
        facts |= {"regret": float(regrets[row].sum()), "best_found": float(found[row].mean())}
        results.append(
            build_result(template, "finished", Evidence(all_pulls[row], *np.zeros((2, len(names)))), None, facts)
        )
    return results
