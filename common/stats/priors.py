"""The prior over an experiment's arms."""

import numpy as np

from brigand.common.stats.empirical_bayes import fitted_priors
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.reward_models import ArmPriors, Bounded, reward_model
from brigand.proto.experiment_pb2 import Definition


class ExperimentPrior:
    """An experiment's prior: its family's if it has one, else one fitted across its own arms."""

    def __init__(self, definition: Definition) -> None:
        self._model, self._prior = reward_model(definition.settings), definition.prior
        prior, profile = definition.prior, definition.prior.profile
        self._offsets, self._variances = np.array(profile.offsets[:]), np.array(profile.variances[:])
        means, variances = self._moments = np.array(prior.means[:]), np.array(prior.variances[:])
        self.from_family = bool(prior.means)
        # What is believed before any pull.
        self.initial = _from_family(means, variances) if prior.means else None

    def given(self, evidence: Evidence) -> ArmPriors | None:
        """The prior for each arm, in the light of what all the arms have shown."""
        if self.initial is None:
            return fitted_priors(self._model, evidence)
        if self._prior.HasField("profile"):
            return self._fitted_profile(evidence)
        (means, variances), arms = self._moments, len(evidence)
        means, variances = _padded(means, arms, means.mean()), _padded(variances, arms, means.var() + variances.max())
        return _from_family(means, variances, self._prior.noise, self._prior.noise_pulls)

    def _fitted_profile(self, evidence: Evidence) -> ArmPriors:
        # Imported here since an agent with no family never needs it.
        from brigand.common.stats.profiles import fitted, mean_readings, rate_moments, rate_readings

        prior, profile = self._prior, self._prior.profile
        offsets = _padded(self._offsets, len(evidence), 0)
        variances = _padded(self._variances, len(evidence), profile.newcomer_variance)
        if isinstance(self._model, Bounded):
            readings = rate_readings(evidence.pulls, self._model.successes(evidence), offsets)
            return _from_family(*rate_moments(*fitted(profile, offsets, variances, readings)))
        repeats = np.maximum(evidence.pulls - 1, 0).sum()
        noise = (prior.noise_pulls * prior.noise + evidence.m2.sum()) / (prior.noise_pulls + repeats)
        means, variances = fitted(profile, offsets, variances, mean_readings(evidence, noise))
        return _from_family(means, variances, noise, prior.noise_pulls)


def _from_family(means: Array, variances: Array, noise: float = 0.0, noise_pulls: float = 0.0) -> ArmPriors:
    return ArmPriors(means, variances, noise=noise, noise_pulls=noise_pulls, typical=float(means.mean()), learned=True)


def _padded(values: Array, arms: int, filler: float) -> Array:
    """For arms that were added to a live experiment after it took its prior."""
    return values if len(values) == arms else np.pad(values, (0, arms - len(values)), constant_values=filler)
