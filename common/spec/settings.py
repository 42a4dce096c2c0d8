"""Options to and from `Settings`, the message in which they are sent and stored."""

import secrets
from dataclasses import fields
from typing import Any

from brigand.common.spec import options as declared
from brigand.common.spec.options import ExperimentOptions, FamilyOptions
from brigand.common.spec.validation import validated
from brigand.proto.experiment_pb2 import Settings
from brigand.proto.families_pb2 import Hyperparameters


def as_dict(options: FamilyOptions, kind: type[FamilyOptions] = ExperimentOptions) -> dict[str, Any]:
    """The options of this kind that have a value."""
    return {each.name: value for each in fields(kind) if (value := getattr(options, each.name)) is not None}


def hyperparameters_of(options: FamilyOptions) -> Hyperparameters:
    said = as_dict(options, FamilyOptions)
    said["candi_means"] = [Hyperparameters.Candidate(means=means) for means in options.candi_means or ()]
    return Hyperparameters(**said)


def given_settings(options: ExperimentOptions) -> Settings:
    """Only what the user said, and the plain defaults."""
    plain = {key: value for key, value in as_dict(options).items() if key not in FamilyOptions.__dataclass_fields__}
    return Settings(**plain, hyperparameters=hyperparameters_of(options) if options.family else None)


def complete_settings(options: ExperimentOptions, *, real: bool, has_sds: bool = False, pairs: int = 0) -> Settings:
    """With every default filled in. `pairs` is the number of arms times that of cases, if it has cases."""
    # Cases are searched, though recorded ones can also be played by an algorithm that is named.
    on_cases = pairs and (options.searches or not (options.algorithm or options.rule or options.rounds))
    until_sure = options.tolerance is not None or ((on_cases or options.top) and not options.budget)
    gaussian = options.reward == "gaussian" or (has_sds and not options.reward and not options.reward_range)
    defaults: dict[str, Any] = {
        "algorithm": "pooled" if options.searches or on_cases or options.live or options.rounds else "elimination",
        "reward": "gaussian" if gaussian else "bounded",
        "reward_range": None if gaussian else (0, 1),
        "goal": "maximize",
        "seed": secrets.randbelow(10**9),
        "stop_at": 0.95 if until_sure else None,
    }
    if not options.live:
        defaults["agents"] = declared.DEFAULT_AGENTS
        usual = declared.DEFAULT_REAL_HORIZON if real else declared.DEFAULT_HORIZON
        defaults["horizon"] = options.budget or (pairs if on_cases else usual)
    return given_settings(validated(ExperimentOptions, defaults | as_dict(options)))


def hyperparameters_in(sent: Hyperparameters) -> dict[str, Any]:
    lists = {"candi_means": [each.means[:] for each in sent.candi_means], "Q": sent.Q[:]}
    return {field.name: lists.get(field.name, value) for field, value in sent.ListFields()}


def options_in(settings: Settings) -> dict[str, Any]:
    """As a spec file would have them. They are not checked."""
    said = {field.name: value[:] if field.name == "reward_range" else value for field, value in settings.ListFields()}
    return hyperparameters_in(said.pop("hyperparameters", Hyperparameters())) | said
