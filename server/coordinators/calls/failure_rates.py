"""How often each arm's calls fail. Without cases, nothing tells whether the calls that failed were the hard ones.

Counted as the worst reward w, failures at the rate f turn a mean m into w + (1 − f)(m − w). No arm then gains by
failing, and a rate that all arms share keeps their order. It adds noise, though, so failures are left out of the
estimates for as long as the arms seem to fail alike.
"""

import math

import numpy as np

from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.machine_effects import EvidenceByAgent
from brigand.common.stats.posteriors import bernoulli_kl
from brigand.server.coordinators.calls.breaker import BreakerConstants
from brigand.server.coordinators.calls.log import CALL, REUSE

# Arms are compared within stretches of one agent's calls. Each ends at this many times the serial at which it began.
STRETCH = 1.5
# Arms that fail alike are taken to differ about this often.
FALSE_ALARMS = 0.01


class FailureRates:
    def __init__(self, rows: Array, usable: Array, worst: float) -> None:
        self._worst, rows = worst, _telling(rows, usable)
        failures = _compared(rows, len(usable))
        self._rates = np.clip(failures.means, 0, 1)
        self.differ = _differ(failures.pulls, self._rates)

    def counted(self, evidence: Evidence) -> Evidence:
        """As if that share of each arm's pulls had given the worst reward."""
        kept = Evidence(*(row * (1 - self._rates) for row in evidence.rows))
        failed = evidence.pulls * self._rates
        mixed = kept + Evidence(failed, failed * self._worst, np.zeros(len(failed)))
        return Evidence(evidence.pulls, mixed.total, mixed.m2)


def _telling(rows: Array, usable: Array) -> Array:
    """The calls that tell of an arm's rate: not probes, nor those of an outage, nor any until the arm first worked."""
    rows = rows[rows["kind"] != REUSE]
    rows = rows[rows["serial"].argsort(kind="stable")]
    arms, failed = rows["arm"], np.isnan(rows["reward"])
    # An outage is a long run of failures, of more than one arm.
    runs, switched = (~failed).cumsum(), np.r_[False, failed[1:] & failed[:-1] & (arms[1:] != arms[:-1])]
    outages = (np.bincount(runs, failed) >= BreakerConstants.TRIP) & (np.bincount(runs, switched) > 0)
    first_worked = np.full(len(usable), len(rows))
    np.minimum.at(first_worked, arms[~failed], np.flatnonzero(~failed))
    proven = usable[arms] & (np.arange(len(rows)) > first_worked[arms])
    return np.asarray(rows[proven & (rows["kind"] == CALL) & ~(failed & outages[runs])])


def _compared(rows: Array, arms: int) -> Evidence:
    """Failures as rewards of 1, with what is due to a flaky machine or a bad hour taken out."""
    times = np.log1p(rows["serial"] / 100) // math.log(STRETCH)
    strata = rows["rank"].astype(np.int64) << 8 | times.astype(np.int64)
    calls = Evidence(np.ones(len(rows)), np.isnan(rows["reward"]) * 1.0, np.zeros(len(rows)))
    keys, cells = calls.by_arm(strata * arms + rows["arm"])
    (by_stratum := EvidenceByAgent(arms)).add(keys // arms, keys % arms, cells)
    return by_stratum.compared(cells.grouped(keys % arms, arms)).evidence


def _differ(calls: Array, rates: Array) -> bool:
    """The likelihood ratio test of each arm's rate against that of the rest, with Bonferroni's correction."""
    others, failed = np.maximum(calls.sum() - calls, 1e-9), calls @ rates
    own, rest, pooled = (
        np.clip(rate, 1e-12, 1 - 1e-12)
        for rate in (rates, (failed - calls * rates) / others, failed / max(calls.sum(), 1))
    )
    ratios = calls * bernoulli_kl(own, pooled) + others * bernoulli_kl(rest, pooled)
    # A χ² of one degree exceeds 2·ln(1/p) − 3 about p of the time, for the p that arise here.
    return bool(ratios.max() > math.log(len(calls) / FALSE_ALARMS) - 1.5)
