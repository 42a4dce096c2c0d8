"""What a result says of a search on shared cases."""

from dataclasses import replace

import numpy as np

from brigand.common.algorithms.search.paired import PairedFit
from brigand.common.algorithms.search.planner import Planner
from brigand.common.results import Result
from brigand.common.results_builder import Estimates
from brigand.common.stats.evidence import Array
from brigand.common.stats.reward_models import reward_model
from brigand.proto.experiment_pb2 import Definition
from brigand.server.coordinators.calls.log import GIVEN_UP

# The cases on which the top arms differ: of at least and at most this many arms, and at most this many cases.
FEWEST_COMPARED, MOST_COMPARED, MOST_CASES = 3, 10, 1_000
Z_95 = 1.96


def paired_estimates(planner: Planner, fit: PairedFit, usable: Array, leader: int) -> Estimates:
    """The error that all arms share widens their intervals, but moves no chance of being best."""
    model, met = planner.model, fit.raw.pulls
    compared = Estimates.from_posterior(model, planner.posterior(fit.rerun_evidence), met > 0, usable, leader)
    means = np.where(met == fit.cases, fit.means, compared.means)
    own = (compared.intervals - compared.means[:, None]) * (fit.noisy | (met < fit.cases))[:, None]
    shared = Z_95**2 * fit.variance * fit.correlation * (1 / met.max() - 1 / fit.cases) * (met < fit.cases)
    ends = means[:, None] + np.array([-1, 1]) * np.sqrt(own * own + shared[:, None])
    return replace(compared, means=means, intervals=np.clip(ends, model.low, model.high))


def paired_facts(
    facts: Result, definition: Definition, fit: PairedFit, ranked: Array, rows: Array, *, details: bool
) -> None:
    names, (shared, gaps, _) = definition.arms[:], fit.differences(int(ranked[0]))
    half, model = Z_95 * np.sqrt(fit.difference_errors(int(ranked[0]))), reward_model(definition.settings)
    ends = np.clip(np.c_[gaps - half, gaps + half], model.low - model.high, model.high - model.low)
    facts["cases"] = fit.cases
    facts["differences"] = {
        names[arm]: {"estimate": gap, "interval": interval, "cases": int(count)}
        for arm, (count, gap, interval) in enumerate(zip(shared.tolist(), gaps.tolist(), ends.tolist(), strict=True))
        if count and arm != ranked[0]
    }
    if given_up := int((rows["kind"] == GIVEN_UP).sum()):
        facts.notes.append(f"A case on which an arm fails every time counts as its worst reward, and {given_up:,} did.")
    if details:
        compared = ranked[: min(max(definition.settings.top + 1, FEWEST_COMPARED), MOST_COMPARED)]
        facts["case_table"] = _differing_cases(definition, fit, compared)


def _differing_cases(definition: Definition, fit: PairedFit, compared: Array) -> list[dict[str, object]]:
    """Those with the widest spread first."""
    arm, case, reward = fit.results
    table = np.full((len(compared), case.max() + 1), np.nan)
    for row, each in zip(table, compared.tolist(), strict=True):
        row[case[arm == each]] = reward[arm == each]
    spread = np.nan_to_num(np.fmax.reduce(table) - np.fmin.reduce(table))
    cases = np.argsort(-spread, kind="stable")[: min(np.count_nonzero(spread), MOST_CASES)]
    names = [definition.arms[each] for each in compared.tolist()]
    cells = np.where(np.isnan(table[:, cases]), None, table[:, cases]).T.tolist()  # type: ignore[call-overload]
    return [
        {"case": definition.cases.names[number], "rewards": dict(zip(names, rewards, strict=True))}
        for number, rewards in zip(cases.tolist(), cells, strict=True)
    ]
