"""Tasks drawn from a spec's meta-prior, as in the experiments of Meta-TS (Kveton et al., 2021).

A run draws γ once, and then each task's means given γ. The draws depend on the run's seed alone, so every algorithm and
method meets the same tasks.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from brigand.common.algorithms.meta_ts import BetaHierarchy, GaussianHierarchy
from brigand.common.errors import InputError
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable
from brigand.common.spec.tables.from_spec import tables_of
from brigand.common.stats.evidence import Array
from brigand.common.stats.random_streams import FAMILY, random_stream
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.families_pb2 import Prior
from brigand.server.families.models import KNOWN_NOISE_PULLS

MOST_MEANS = 10**7
# Keys of a run's FAMILY stream. Key 0 is the prior service's.
TASKS_STREAM, LOCKSTEP_STREAM = 1, 2


class SampledTasks(NamedTuple):
    # Each arm's γ, or the number of a candidate.
    gamma: Array
    # A row for each task: on 0..1 for bounded rewards.
    means: Array


def template_table(spec: Spec) -> ArmsTable:
    """The spec's arms, with means that each task will replace."""
    if not (spec.sigma or spec.phi_beta):
        raise InputError(
            "tasks are drawn from a meta-prior: give sigma, sigma_0 and sigma_q, or phi_beta and candi_means"
        )
    if spec.arms is None and spec.candi_means and (size := len(spec.candi_means[0])) > 1:
        spec = replace(spec, arms=[f"arm-{number}" for number in range(1, size + 1)])
    table, *later = tables_of(spec)
    if later or table.means is not None:
        raise InputError('tasks are drawn, means and all, so give the arms by name alone, as in arms = ["a", "b"]')
    if (spec.tasks or 0) * (arms := len(table.names)) > MOST_MEANS:
        raise InputError(f"tasks × arms must be at most {MOST_MEANS:,}")
    low, _ = spec.reward_range or (0, 1)
    return ArmsTable(table.names, [low] * arms, [spec.sigma] * arms if spec.sigma else None)


def hierarchy_of(template: Definition) -> GaussianHierarchy | BetaHierarchy:
    given = template.settings.hyperparameters
    return GaussianHierarchy.of(given) if given.sigma else BetaHierarchy.of(given)


def draw(template: Definition, tasks: int, run: int) -> SampledTasks:
    rng = random_stream((template.settings.seed + run) % 2**63, FAMILY, TASKS_STREAM)
    return SampledTasks(*hierarchy_of(template).draw_tasks(tasks, len(template.arms), rng))


def definitions_of(template: Definition, drawn: SampledTasks) -> list[Definition]:
    low, high = template.settings.reward_range or (0, 1)
    means = np.clip(low + (high - low) * drawn.means, low, high) if template.settings.reward_range else drawn.means
    return [
        Definition(name=str(task), settings=template.settings, arms=template.arms, means=row, sds=template.sds)
        for task, row in enumerate(means.tolist(), 1)
    ]


def true_prior(template: Definition, gamma: Array) -> Prior:
    """What the oracle knows: the distribution from which the tasks' means are drawn."""
    hierarchy, arms = hierarchy_of(template), len(template.arms)
    means, variances = (np.resize(moment, arms) for moment in hierarchy.task_prior(gamma))
    noise = template.settings.hyperparameters.sigma**2
    return Prior(means=means, variances=variances, noise=noise, noise_pulls=KNOWN_NOISE_PULLS if noise else 0)
