"""A prior fitted across an experiment's own arms. Under a flat one, many barely tried arms would soak up all belief."""

import numpy as np

from brigand.common.stats.evidence import Evidence
from brigand.common.stats.reward_models import ArmPriors, RewardModel

# With fewer arms, their spread says too little.
FEWEST_ARMS = 5
# The fit is made afresh from these very arms, so it needs less of a hedge than a prior from elsewhere.
FLAT_SHARE = 0.001
_SPREADS = 4.0 ** np.arange(-7, 2.1, 0.5)[:, None]


def fitted_priors(model: RewardModel, evidence: Evidence) -> ArmPriors | None:
    """The random-effects model meanₐ ~ N(μ, τ² + σ²/nₐ), with τ² averaged over a grid by its restricted likelihood.

    With wₐ = 1/(τ² + σ²/nₐ), its log is ½ (Σ ln w − ln Σw − Σ w·(mean − μ̂)²) (Patterson and Thompson, 1971).
    """
    seen = evidence[evidence.pulls > 0]
    if len(seen) < FEWEST_ARMS:
        return None
    levels = model.levels(seen)
    errors = model.noise(seen) / seen.pulls
    origin = levels.mean()
    levels = levels - origin
    spreads = _SPREADS * (levels @ levels + errors.sum()) / len(seen)

    weights = 1 / (spreads + errors)
    precision = weights.sum(axis=1)
    centres = weights @ levels / precision
    residual_ss = weights @ levels**2 - precision * centres**2
    # The last term is a prior flat in the standard deviation, which leans to the wide, safe side.
    log_likelihood = 0.5 * (np.log(weights).sum(axis=1) - np.log(precision) - residual_ss + np.log(spreads[:, 0]))
    posterior = np.exp(log_likelihood - log_likelihood.max())
    posterior /= posterior.sum()

    variance = posterior @ (spreads[:, 0] + 1 / precision)
    mean = model.plausible(origin + posterior @ centres, seen)
    return ArmPriors(np.full(len(evidence), mean), np.full(len(evidence), variance), FLAT_SHARE)
