"""`brigand.simulate`: many runs of the real protocol code with no network, on all cores."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import Any

import numpy as np

from brigand.common.algorithms.registry import allow_rule
from brigand.common.errors import InputError
from brigand.common.results import Result, regret_curve
from brigand.common.results_builder import build_result
from brigand.common.spec.options import SpecFile
from brigand.common.spec.tables.from_spec import tables_of
from brigand.common.stats.reward_models import reward_model
from brigand.lab import sweep
from brigand.lab.baselines import play_baseline
from brigand.lab.simulator import play, play_in_family
from brigand.lab.sites import site_for
from brigand.proto.experiment_pb2 import Definition
from brigand.server.coordinators.rounds_facts import traffic
from brigand.server.families.service import FamilyService
from brigand.server.families.store import FamilyStore

DEFAULT_RUNS = 20

# Told how many runs are done, and how many there are.
Progress = Callable[[int, int], None]


def simulate(spec: SpecFile = None, *, progress: Progress | None = None, **options: Any) -> Any:
    """Means over `runs` runs, as a Result; or a list of them if any option is a list.

    `spec` is a spec file's path, and keywords override it. Each run's result depends only on the options and the seed.
    """
    specs, listed = sweep.combinations(spec, options)
    tables, runs = tables_of(specs[0]), specs[0].runs or DEFAULT_RUNS
    if specs[0].reward_fn or tables[0].means is None:
        raise InputError("simulate needs true means: an arms table with mean, or successes and trials; else use `run`")
    series = [sweep.definitions(chosen, tables) for chosen in specs]
    jobs = [(tasks, run) for tasks in series for run in range(runs)]
    results, finished = [], []
    with site_for(specs[0]) as site:
        for done, run in enumerate(site.map(one_run, jobs), 1):
            finished.append(run)
            if len(finished) == runs:
                results.append(sweep.over_runs(finished))
                finished = []
            if progress:
                progress(done, len(jobs))
    return results if listed else results[0]


def one_run(tasks: list[Definition], run: int) -> Result:
    if tasks[0].settings.rule:
        allow_rule(tasks[0].settings.rule)
    # Each run has a family of its own, which starts empty and is never stored.
    with closing(FamilyService(FamilyStore.in_memory())) if tasks[0].settings.family else nullcontext() as family:
        return sweep.in_series([_one_task(task, family) for task in sweep.seeded(tasks, run)])


def _one_task(definition: Definition, family: FamilyService | None) -> Result:
    settings, names = definition.settings, definition.arms[:]
    leader: int | None
    if settings.algorithm in ("central", "independent"):
        evidence, curve = play_baseline(definition)
        means = reward_model(settings).posterior(evidence).mean
        leader, survivors = int(np.where(evidence.pulls > 0, means, -np.inf).argmax()), np.ones(len(names), bool)
        # The central sampler is one that the fleet would have to call for every pull.
        calls = settings.horizon if settings.algorithm == "central" else 0
        result = Result(rounds=calls, messages=2 * settings.agents * calls, bytes=None if calls else 0)
        result |= {"ending": "horizon", "curve": regret_curve(curve.tolist())}
    else:
        coordinator = play_in_family(definition, family) if family else play(definition)
        evidence, leader, survivors = coordinator.totals, coordinator.leader(), ~coordinator.eliminated()
        result = Result(traffic(coordinator.history), ending=coordinator.run.ending)
        result["curve"] = regret_curve(
            [(0, 0), *((at.clock * settings.agents, at.regret) for at in coordinator.history)]
        )
    best_arm = None if leader is None else names[leader]
    result |= sweep.judged(definition, best_arm, survivors) | {"spent": int(evidence.pulls.sum()), "best_arm": best_arm}
    return build_result(definition, "finished", evidence, None, result)
