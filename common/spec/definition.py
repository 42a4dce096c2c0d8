"""From a spec and its arms to the definitions of experiments, and the checks that any definition must pass."""

import logging
import secrets
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from brigand.common import limits
from brigand.common.errors import InputError
from brigand.common.spec.cases import check_cases, packed_cases, recorded_cases, recorded_sds
from brigand.common.spec.options import ExperimentOptions, Spec
from brigand.common.spec.settings import complete_settings, options_in
from brigand.common.spec.tables.arms import ArmsTable
from brigand.common.spec.tables.cases import read_cases
from brigand.common.spec.tables.text import normalize_name
from brigand.common.spec.validation import validated
from brigand.common.stats.evidence import Evidence
from brigand.common.stats.packing import checked_pulls, pack_counts
from brigand.common.stats.reward_models import reward_model
from brigand.proto.experiment_pb2 import Column, Definition
from brigand.proto.families_pb2 import Hyperparameters

log = logging.getLogger(__name__)


def define(name: str, spec: Spec, table: ArmsTable) -> Definition:
    real = table.means is None or spec.reward_fn is not None or spec.cases is not None or spec.live
    cases = None if spec.cases is None else packed_cases(read_cases(spec.cases))
    if table.recorded and not real:
        cases = recorded_cases(table.recorded)
    pairs = len(table.names) * len(cases.names) if cases else 0
    settings = complete_settings(spec, real=real, has_sds=table.sds is not None, pairs=pairs)
    if settings.HasField("control"):
        control = normalize_name(settings.control)
        settings.control = next((arm for arm in table.names if normalize_name(arm) == control), settings.control)
    definition = Definition(
        name=name,
        settings=settings,
        arms=table.names,
        columns=[Column(name=column, cells=cells) for column, cells in table.columns.items()],
        request=secrets.randbits(64),
        cases=cases,
    )
    low, high = settings.reward_range or (0, 1)
    if spec.live and table.trials:
        trials, successes = np.array(table.trials, float), np.array(table.successes, float)
        m2 = (high - low) ** 2 * successes * (1 - successes / np.maximum(trials, 1))
        history = Evidence(trials, low * trials + (high - low) * successes, m2)
        definition.history.CopyFrom(pack_counts(np.arange(len(trials)), history))
    elif spec.live and table.means:
        log.warning("%s: means alone are passed over; to start from history, give successes and trials", name)
    if not real:
        # Successes over trials is a share of the range, whereas a mean is in the rewards' own units.
        definition.means.extend(low + (high - low) * mean if table.trials else mean for mean in table.means or [])
        definition.sds.extend(table.sds or [])
        if table.recorded and settings.reward == "gaussian":
            definition.sds[:] = recorded_sds(table.recorded, definition.means[:])
    try:
        check(definition)
    except InputError as error:
        raise InputError(f"{spec.arms}: {error}" if isinstance(spec.arms, Path) else str(error)) from None
    return definition


def check_name(name: str) -> None:
    if not (0 < len(name) <= limits.MAX_NAME_CHARS and name.isprintable() and name == name.strip()):
        raise InputError(f"a name must be 1 to {limits.MAX_NAME_CHARS} printable characters, not {name!r:.120}")


def check_arms(arms: Sequence[str]) -> None:
    if not 0 < len(arms) <= limits.MAX_ARMS:
        raise InputError(f"an experiment needs 1 to {limits.MAX_ARMS:,} arms, not {len(arms):,}")
    for arm, count in Counter(map(normalize_name, arms)).items():
        if not 0 < len(arm) <= limits.MAX_ARM_NAME_CHARS:
            raise InputError(f"an arm's name must have 1 to {limits.MAX_ARM_NAME_CHARS:,} characters: {arm!r:.80}")
        if count > 1:
            raise InputError(f"the arm {arm!r} is listed {count} times; give each arm a name of its own")


def check_min_share(min_share: float, arms: int) -> None:
    if not 0 <= min_share * arms <= 1 + 1e-9:
        raise InputError(f"with {arms} arms, min_share must be from 0 to {1 / arms:.3g}, not {min_share:g}")


def check_hyperparameters(given: Hyperparameters, reward: str, arms: int) -> None:
    """Whether values that are sound in themselves suit an experiment."""
    if given.sigma and reward != "gaussian":
        raise InputError(
            "sigma, sigma_0 and sigma_q are for gaussian rewards; bounded ones take phi_beta and candi_means"
        )
    if given.phi_beta and reward != "bounded":
        raise InputError(
            "phi_beta and candi_means are for bounded rewards; gaussian ones take sigma, sigma_0 and sigma_q"
        )
    if {len(candidate.means) for candidate in given.candi_means} not in (set(), {1}, {arms}):
        raise InputError(f"candi_means must all be single means, or all be lists of one for each of the {arms} arms")


def check(definition: Definition) -> None:
    """Raise InputError unless this definition, whose settings are complete, can be played."""
    arms, settings = definition.arms, definition.settings
    check_arms(arms)
    lengths = {len(definition.means), len(definition.sds)} - {0} | {len(column.cells) for column in definition.columns}
    if lengths - {len(arms)}:
        raise InputError("means, sds and columns must each have one entry for each arm")
    if settings.agents * settings.horizon > 1000 * limits.MAX_HORIZON:
        raise InputError(f"agents × horizon must be at most {1000 * limits.MAX_HORIZON:,}")
    check_min_share(settings.min_share, len(arms))
    if settings.family:
        check_name(settings.family)
        check_hyperparameters(settings.hyperparameters, settings.reward, len(arms))
    if settings.top > len(arms):
        raise InputError(f"top is {settings.top}, but there are only {len(arms):,} arms")
    if settings.HasField("control") and settings.control not in arms:
        raise InputError(f"control must be one of the arms, not {settings.control!r:.80}")
    model = reward_model(settings)
    check_cases(definition, model)
    checked_pulls(definition.history, len(arms), model)
    for arm, mean in zip(arms, definition.means, strict=False):
        if not model.low <= mean <= model.high:
            raise InputError(
                f"the mean of {arm!r} is {mean:g}, outside the reward range {model.low:g},{model.high:g}; "
                "give --reward-range LOW,HIGH, or add an sd column for Gaussian rewards"
            )
    if settings.reward == "gaussian" and definition.means and not definition.sds:
        raise InputError("simulated Gaussian rewards need an sd column beside mean")
    if not all(0 <= sd <= limits.MAX_REWARD for sd in definition.sds):
        raise InputError("an sd must be a number that is not negative")


def accepted(sent: Definition) -> Definition:
    """A definition from the wire, checked, with its defaults filled in and without what only a server may set."""
    check_name(sent.name)
    definition = Definition()
    definition.CopyFrom(sent)
    definition.ClearField("prior")
    options = validated(ExperimentOptions, options_in(sent.settings))
    pairs = len(sent.arms) * len(sent.cases.names)
    definition.settings.CopyFrom(complete_settings(options, real=not sent.means, has_sds=bool(sent.sds), pairs=pairs))
    check(definition)
    return definition
