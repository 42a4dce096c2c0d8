"""`brigand.simulate`: many runs of the real protocol code with no network, on all cores."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import starmap
from typing import Any

from brigand.common.algorithms.registry import allow_algorithm, allow_rule
from brigand.common.errors import InputError
from brigand.common.results import Result
from brigand.common.results_builder import build_result
from brigand.common.rpc import methods
from brigand.common.spec.options import SpecFile
from brigand.common.spec.tables.from_spec import tables_of
from brigand.common.stats.evidence import Evidence
from brigand.lab import aggregation, sweep
from brigand.lab.backends import site_for
from brigand.lab.meta_ts import drawn_tasks, lockstep
from brigand.lab.replay import search_outcome
from brigand.lab.simulator import outcome_of
from brigand.proto.experiment_pb2 import Definition
from brigand.server.families.deliveries import delivery, request_for
from brigand.server.families.service import FamilyService
from brigand.server.families.store import FamilyStore

DEFAULT_RUNS = 20
# In lockstep runs are cheap, and 3,000 of 20 drawn tasks give the mean regret within about 5%. Longer runs get fewer.
LOCKSTEP_RUNS, LOCKSTEP_TASKS = 3_000, 60_000

# Told how many runs are done, and how many there are.
Progress = Callable[[int, int], None]


def simulate(spec: SpecFile = None, *, progress: Progress | None = None, **options: Any) -> Any:
    """Means over `runs` runs, as a Result; or a list of them if any option is a list.

    `spec` is a spec file's path, and keywords override it. The result depends only on the options and the seed.
    """
    specs, listed = sweep.combinations(spec, options, simulated=True)
    if specs[0].cases is not None or specs[0].resume:
        raise InputError("cases and resume are for `run`; to replay results, give a table of arm,case,reward as --arms")
    tables = [drawn_tasks.template_table(specs[0])] if specs[0].tasks else tables_of(specs[0])
    if specs[0].reward_fn or tables[0].means is None:
        raise InputError("simulate needs true means: an arms table with mean, or successes and trials; else use `run`")
    studies = [
        SimulationConfig(sweep.definitions(each, tables), each.named_method or "ada-ts", each.tasks or 0)
        for each in specs
    ]
    runs = specs[0].runs or min(study.default_runs for study in studies)
    jobs = [(study, block) for study in studies for block in study.blocks(runs)]
    results: list[Result] = []
    finished: list[Result] = []
    # No other process could load a class that was defined in the caller's script or notebook.
    is_local = any(str(name).startswith("__main__:") for each in specs for name in (each.algorithm, each.rule))
    with site_for(specs[0]) as site:
        for block in (starmap if is_local else site.map)(SimulationConfig.play, jobs):
            finished += block
            if len(finished) == runs:
                results.append(Result(aggregation.over_runs(finished), **specs[len(results)].facts()))
                finished = []
            if progress:
                progress(len(results) * runs + len(finished), len(specs) * runs)
    return results if listed else results[0]


@dataclass(frozen=True)
class SimulationConfig:
    """One combination of options."""

    # The tasks; or, if some are `drawn`, the one template that they follow.
    tasks: list[Definition]
    method: str
    drawn: int

    @property
    def in_lockstep(self) -> bool:
        return bool(self.drawn) and lockstep.suits(self.tasks[0])

    @property
    def default_runs(self) -> int:
        return max(min(LOCKSTEP_RUNS, LOCKSTEP_TASKS // self.drawn), DEFAULT_RUNS) if self.in_lockstep else DEFAULT_RUNS

    def blocks(self, runs: int) -> list[range]:
        """The runs of each job."""
        if self.in_lockstep:
            return lockstep.blocks(self.tasks[0], self.drawn, runs)
        return [range(run, run + 1) for run in range(runs)]

    def play(self, runs: range) -> list[Result]:
        if self.in_lockstep:
            return lockstep.play_runs(self.tasks[0], self.drawn, self.method, runs)
        allow_algorithm(self.tasks[0].settings.algorithm)
        if self.tasks[0].settings.rule:
            allow_rule(self.tasks[0].settings.rule)
        return [self._one_run(run) for run in runs]

    def _one_run(self, run: int) -> Result:
        tasks = self.tasks
        if self.drawn:
            draw = drawn_tasks.draw(tasks[0], self.drawn, run)
            tasks = drawn_tasks.definitions_of(tasks[0], draw)
        tasks = sweep.seeded(tasks, run)
        if self.method == "oracle":
            for task in tasks:
                task.prior.CopyFrom(drawn_tasks.true_prior(task, draw.gamma))
        if self.method == "oracle" or not tasks[0].settings.family:
            results = [_one_task(task)[0] for task in tasks]
        else:
            # Each run has a family of its own, which starts empty and is never stored.
            with closing(FamilyService(FamilyStore.in_memory())) as family:
                results = [play_in_family(task, family, teaches=self.method != "none") for task in tasks]
        series = aggregation.in_series(results)
        return Result(series, tasks=1, task_regret=[series.regret]) if self.drawn == 1 else series


def play_in_family(task: Definition, family: FamilyService, *, teaches: bool = True) -> Result:
    task.prior.CopyFrom(family.call(methods.ASK, request_for(task)))
    result, evidence = _one_task(task)
    if teaches:
        given = delivery(task, evidence, 0, real=False)
        # Simulated experiments share a uid, but the tasks of a run have different seeds.
        given.task.name = str(task.settings.seed)
        family.call(methods.GIVE, given)
    return result


def _one_task(definition: Definition) -> tuple[Result, Evidence]:
    searches = definition.settings.budget or definition.settings.stop_at
    outcome = (search_outcome if searches else outcome_of)(definition)
    evidence, best_arm = outcome.evidence, None if outcome.leader is None else definition.arms[outcome.leader]
    facts = outcome.facts | aggregation.judged(definition, best_arm, outcome.survivors, outcome.facts.get("top", ()))
    facts |= {"spent": int(evidence.pulls.sum()), "best_arm": best_arm}
    return build_result(definition, "finished", evidence, None, facts), evidence
