"""An experiment's cases, as its definition holds them: the user's test set, or a table of recorded results."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from brigand.common import limits
from brigand.common.algorithms.registry import is_search
from brigand.common.errors import InputError
from brigand.common.spec.tables.arms import Recorded
from brigand.common.stats.packing import numbers
from brigand.common.stats.reward_models import RewardModel
from brigand.proto.experiment_pb2 import Cases, Definition

# A case is named by the first of these columns that tells all cases apart; or else by its number, from 1.
NAMING_COLUMNS = ("case", "id")
LONGEST_NAME = 200


def packed_cases(cases: Sequence[Any]) -> Cases:
    """With their rows only if JSON gives each back as it was."""
    try:
        rows = [json.dumps(case) for case in cases]
        texts, sendable = rows, all(repr(json.loads(row)) == repr(case) for row, case in zip(rows, cases, strict=True))
    except (TypeError, ValueError):
        rows, texts, sendable = [], [_described(case) for case in cases], False
    if sum(map(len, rows)) > limits.MAX_TABLE_BYTES:
        sendable = False
    digest = hashlib.sha256("\n".join(texts).encode(errors="replace")).hexdigest()
    return Cases(names=_names(cases), rows=rows if sendable else [], digest=digest)


def _described(case: Any) -> str:
    """The same in every process, as an address or the order of a set is not."""
    if isinstance(case, Mapping):
        return repr([(_described(key), _described(value)) for key, value in case.items()])
    if isinstance(case, list | tuple):
        return repr([*map(_described, case)])
    if isinstance(case, set | frozenset):
        return repr(sorted(map(_described, case)))
    if isinstance(case, np.ndarray) and not case.dtype.hasobject:
        return hashlib.sha256(case.tobytes()).hexdigest()
    return re.sub(r" at 0x[0-9a-f]+", "", repr(case))


def _names(cases: Sequence[Any]) -> list[str]:
    candidates: list[Sequence[Any]] = [cases]
    if all(isinstance(case, Mapping) for case in cases):
        candidates = [[case.get(title) for case in cases] for title in NAMING_COLUMNS]
    for values in candidates:
        if all(isinstance(value, str | int | np.integer) for value in values):
            names = [str(value) for value in values]
            fit = all(0 < len(name) <= LONGEST_NAME and name.isprintable() and name == name.strip() for name in names)
            if fit and len(set(names)) == len(names):
                return names
    return [str(number) for number in range(1, len(cases) + 1)]


def recorded_cases(recorded: Recorded) -> Cases:
    kept = ~np.isnan(recorded.reward)
    # A case on which every call failed is no case.
    numbered, case = np.unique(recorded.case[kept], return_inverse=True)
    cases = Cases(names=[recorded.cases[number] for number in numbered.tolist()])
    cases.digest = hashlib.sha256(json.dumps(cases.names[:]).encode()).hexdigest()
    cases.recorded.arms.extend(recorded.arm[kept].tolist())
    cases.recorded.cases.extend(case.tolist())
    cases.recorded.rewards.extend(recorded.reward[kept].tolist())
    return cases


def recorded_sds(recorded: Recorded, means: Sequence[float]) -> list[float]:
    kept = ~np.isnan(recorded.reward)
    arm, reward = recorded.arm[kept], recorded.reward[kept]
    return list(np.sqrt(np.bincount(arm, (reward - np.array(means)[arm]) ** 2) / np.bincount(arm)).tolist())


def check_cases(definition: Definition, model: RewardModel) -> None:
    cases, recorded, settings = definition.cases, definition.cases.recorded, definition.settings
    if len(cases.rows) not in (0, len(cases.names)):
        raise InputError("the cases must each have a name and a row")
    if not (recorded.arms or recorded.cases or recorded.rewards):
        if cases.names and (definition.means or not is_search(settings)):
            raise InputError("cases are for a search with a reward function")
        return
    arms, numbered, rewards = numbers(recorded.arms), numbers(recorded.cases), np.array(recorded.rewards[:])
    whole = len(arms) == len(numbered) == len(rewards) and definition.means and numbered.max() < len(cases.names)
    if not (whole and np.array_equal(np.unique(arms), np.arange(len(definition.arms)))):
        raise InputError("recorded results must each have an arm, a case and a reward, and every arm some")
    if len(np.unique(arms * len(cases.names) + numbered)) < len(arms):
        raise InputError("recorded results must not repeat a pair of an arm and a case")
    if not (fits := (rewards >= model.low) & (rewards <= model.high)).all():
        row = fits.argmin()
        raise InputError(
            f"{definition.arms[arms[row]]!r} has the reward {rewards[row]:g} on case {cases.names[numbered[row]]}, "
            f"outside the range {model.low:g},{model.high:g}; give --reward-range LOW,HIGH, or --reward gaussian"
        )
