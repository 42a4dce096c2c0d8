"""Meta-TS and AdaTS one pull at a time, over the closed forms that the prior service uses."""

import operator
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from brigand.common.algorithms.meta_ts import BetaHierarchy, GaussianHierarchy, Normal
from brigand.common.errors import InputError
from brigand.common.spec.definition import check_hyperparameters
from brigand.common.spec.options import FamilyOptions
from brigand.common.spec.settings import hyperparameters_of
from brigand.common.spec.validation import validated
from brigand.common.stats.evidence import Array
from brigand.common.stats.reward_models import Bounded, Gaussian, RewardModel
from brigand.proto.families_pb2 import Hyperparameters

Hierarchy = TypeVar("Hierarchy", GaussianHierarchy, BetaHierarchy)


def _whole(name: str, value: Any, least: int, below: float = np.inf) -> int:
    try:
        if least <= operator.index(value) < below:
            return operator.index(value)
    except TypeError:
        pass
    wanted = f"of {least} or more" if below == np.inf else f"from {least} to {below - 1}"
    raise InputError(f"{name} must be a whole number {wanted}, not {value!r:.60}")


def _checked(**hyperparameters: Any) -> Hyperparameters:
    for name, value in hyperparameters.items():
        if value is None and name != "Q":
            raise InputError(f"{name} must be given")
    try:
        plain = {name: np.asarray(value).tolist() for name, value in hyperparameters.items()}
    except ValueError:
        raise InputError("candi_means must have as many means in each candidate, and Q one number for each") from None
    return hyperparameters_of(validated(FamilyOptions, plain))


class _MetaLearner(Generic[Hierarchy]):
    def __init__(
        self,
        hierarchy: Hierarchy,
        rewards: RewardModel,
        tasks: int,
        arms: int,
        update_freq: int,
        order: str,
        seed: int | None,
        method: str,
    ) -> None:
        if order not in ("episodic", "concurrent"):
            raise InputError(f"order must be 'episodic' or 'concurrent', not {order!r:.60}")
        self.N, self.K, self.order, self.method = _whole("N", tasks, 1), _whole("K", arms, 1), order, method
        self.update_freq = _whole("update_freq", update_freq, 1)
        self._hierarchy: Hierarchy = hierarchy
        self._rewards = rewards
        self._rng = np.random.default_rng(None if seed is None else _whole("seed", seed, 0))
        self._pulls, self._totals = np.zeros((2, self.N, self.K))
        # Each task's term as the meta-posterior last took it, and their sum.
        self._sum = self._term(0)
        self._terms = np.zeros((self.N, *self._sum.shape))
        self._steps = 0
        self._uncounted: set[int] = set()
        self._draws: dict[int, Array] = {}

    def take_action(self, i: int, t: int) -> int:
        """The arm to pull in task `i`. The step `t` is not needed, here or in `receive_reward`."""
        i = _whole("the task i", i, 0, self.N)
        if self.order == "episodic" and self.method == "meta-ts":
            if i not in self._draws:
                self._draws[i] = self._hierarchy.draw(self._sum, self._rng)
            gamma = self._draws[i]
        else:
            # γ given all the evidence, then the means given γ: an exact draw of both, in which each pull counts once.
            gamma = self._hierarchy.draw(self._sum - self._terms[i] + self._term(i), self._rng)
        return int(self._hierarchy.sample(gamma, self._pulls[i], self._totals[i], self._rng).argmax())

    def receive_reward(self, i: int, t: int, A: int, R: float, episode_finished: bool = False) -> None:
        """Arm `A` gave `R` in task `i`. In episodic order, other tasks learn from it once `episode_finished`."""
        i, arm = _whole("the task i", i, 0, self.N), _whole("the arm A", A, 0, self.K)
        reward = self._rewards.checked(R, fix="")
        self._pulls[i, arm] += 1
        self._totals[i, arm] += reward
        self._steps += 1
        self._uncounted.add(i)
        if self.order == "concurrent" and self._steps % self.update_freq == 0:
            while self._uncounted:
                self._count(self._uncounted.pop())
        elif episode_finished:
            self._count(i)

    def _term(self, task: int) -> Array:
        return self._hierarchy.term(self._pulls[task], self._totals[task])

    def _count(self, task: int) -> None:
        term = self._term(task)
        self._sum += term - self._terms[task]
        self._terms[task] = term


class GaussianMetaTS(_MetaLearner[GaussianHierarchy]):
    """N tasks of K arms. An arm's γ ~ N(0, sigma_q²), a task's mean ~ N(γ, sigma_0²), a reward ~ N(mean, sigma²)."""

    def __init__(
        self,
        sigma: float,
        sigma_0: float,
        sigma_q: float,
        N: int,
        K: int,
        order: str = "episodic",
        seed: int | None = None,
        *,
        method: str = "meta-ts",
    ) -> None:
        given = _checked(sigma=sigma, sigma_0=sigma_0, sigma_q=sigma_q, method=method)
        super().__init__(GaussianHierarchy.of(given), Gaussian(minimize=False), N, K, 1, order, seed, method)

    @property
    def meta_post(self) -> Normal:
        """The `mean` and `variance` of each arm's γ."""
        return self._hierarchy.meta_posterior(self._sum)

    @property
    def posterior_u(self) -> Array:
        """The mean of each task's arms. Under Meta-TS it is given the task's γ, or γ's mean if it has drawn none."""
        return self._posterior().mean

    @property
    def posterior_cov_diag(self) -> Array:
        """The variances that go with `posterior_u`."""
        return self._posterior().variance

    def _posterior(self) -> Normal:
        if self.method == "ada-ts":
            others = self._hierarchy.meta_posterior((self._sum - self._terms).swapaxes(0, 1))
            return self._hierarchy.posterior(others.mean, self._pulls, self._totals, others.variance)
        gammas = np.tile(self.meta_post.mean, (self.N, 1))
        for task, gamma in self._draws.items():
            gammas[task] = gamma
        return self._hierarchy.posterior(gammas, self._pulls, self._totals)


class BernoulliMetaTS(_MetaLearner[BetaHierarchy]):
    """N tasks of K arms. Rates ~ Beta(mean/phi_beta, (1-mean)/phi_beta) for one of `candi_means`, chosen by Q."""

    def __init__(
        self,
        phi_beta: float,
        candi_means: ArrayLike,
        Q: ArrayLike | None,
        N: int,
        K: int,
        update_freq: int = 1,
        order: str = "episodic",
        seed: int | None = None,
        *,
        method: str = "meta-ts",
    ) -> None:
        given = _checked(phi_beta=phi_beta, candi_means=candi_means, Q=Q, method=method)
        check_hyperparameters(given, "bounded", K)
        super().__init__(BetaHierarchy.of(given), Bounded(0, 1, minimize=False), N, K, update_freq, order, seed, method)

    @property
    def Q(self) -> Array:
        """The chance of each candidate."""
        return self._hierarchy.meta_posterior(self._sum)

    meta_post = Q

    @property
    def posterior_alpha(self) -> Array:
        """The α of each task's arms, given the task's candidate, or the likeliest if it has drawn none."""
        return np.asarray(self._posterior()[0])

    @property
    def posterior_beta(self) -> Array:
        """The β that goes with `posterior_alpha`."""
        return np.asarray(self._posterior()[1])

    def _posterior(self) -> Array:
        gammas = np.full(self.N, self.Q.argmax())
        gammas[list(self._draws)] = list(self._draws.values())
        return self._hierarchy.posterior(gammas, self._pulls, self._totals)
