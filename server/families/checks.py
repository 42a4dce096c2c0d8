"""Whether a call to the prior service could be sound. It is looked at before anything changes."""

from collections.abc import Sequence

import numpy as np

from brigand.common import limits
from brigand.common.errors import InputError
from brigand.common.rpc.families_client import MAX_PULLS
from brigand.common.spec.definition import check_arms, check_hyperparameters, check_name
from brigand.common.spec.options import FamilyOptions
from brigand.common.spec.settings import hyperparameters_in
from brigand.common.spec.validation import validated
from brigand.common.stats.evidence import Array
from brigand.proto.families_pb2 import Delivery, PriorRequest, Task
from brigand.server.families.accumulators import by_size, evidence_of


def check_request(request: PriorRequest) -> None:
    _check_family(request.family, request.reward)
    check_arms(request.arms)
    validated(FamilyOptions, hyperparameters_in(request.hyperparameters))
    check_hyperparameters(request.hyperparameters, request.reward, len(request.arms))


def check_delivery(delivery: Delivery) -> None:
    _check_family(delivery.family, delivery.reward)
    check_tasks([delivery.task], delivery.reward)
    if not np.isfinite(delivery.age):
        raise InputError("an experiment's age must be a finite number")


def _check_family(name: str, reward: str) -> None:
    check_name(name)
    if reward not in ("bounded", "gaussian"):
        raise InputError(f"reward must be bounded or gaussian, not {reward!r:.60}")


def check_tasks(tasks: Sequence[Task], reward: str) -> None:
    for arms in {tuple(task.arms[:]) for task in tasks}:
        check_arms(arms)
    for task in tasks:
        if not (0 < len(task.name) <= limits.MAX_NAME_CHARS and task.version < 2**63):
            raise InputError(
                f"a task needs a name of 1 to {limits.MAX_NAME_CHARS} characters, and a version below 2^63"
            )
        if len(task.table) != 24 * (size := len(task.arms)):
            raise InputError(f"a table of {size} arms must have {24 * size} bytes, not {len(task.table)}")
    low, high = (0, 1) if reward == "bounded" else (-2 * limits.MAX_REWARD, 2 * limits.MAX_REWARD)
    for alike in by_size(tasks):
        pulls, total, m2 = evidence_of(alike).rows
        # NaN fails every comparison, so each of these also refuses it.
        _require(alike, (pulls >= 0) & (pulls <= MAX_PULLS), f"pulls must be from 0 to {MAX_PULLS:,}")
        possible = (low * pulls <= total) & (total <= high * pulls) & (m2 >= 0) & (m2 <= high**2 * pulls)
        _require(alike, possible, "the rewards' sum or spread is not possible for that many pulls")


def _require(tasks: Sequence[Task], holds: Array, fault: str) -> None:
    if not holds.all():
        raise InputError(f"in task {tasks[int(holds.all(axis=1).argmin())].name!r}, {fault}")
