"""An experiment's options, with their defaults and checks, whether they come from a file, Python or the wire."""

import difflib
import os
import re
import secrets
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from brigand.common import limits
from brigand.common.errors import InputError
from brigand.common.tables import read_text
from brigand.proto.experiment_pb2 import Settings
from brigand.proto.families_pb2 import Hyperparameters

Algorithm = Literal["elimination", "paper", "paper-literal", "pooled", "central", "independent", "demab"]
BASELINES = ("central", "independent", "demab")
SpecFile = str | os.PathLike[str] | None
Seconds = Annotated[float, Field(gt=0, le=366 * 86_400)]
Reward = Annotated[float, Field(ge=-limits.MAX_REWARD, le=limits.MAX_REWARD)]

DEFAULT_AGENTS = 4
DEFAULT_HORIZON = 100_000
# Real pulls cost time or money, so their default ceiling is low.
DEFAULT_REAL_HORIZON = 1_000


def comma_separated(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _as_lists(value: Any) -> Any:
    """A candidate that is one number holds for every arm."""
    return [[each] if isinstance(each, int | float) else each for each in value] if isinstance(value, list) else value


Share = Annotated[float, Field(gt=0, lt=1)]
Candidates = Annotated[list[Annotated[list[Share], Field(min_length=1)]], Field(min_length=1, max_length=1_000)]


class FamilyModel(BaseModel):
    """Explicit values for a family's model, named as on the Meta-TS page. Those left out are learned."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    method: Literal["ada-ts", "meta-ts"] | None = None
    sigma: float | None = Field(None, ge=1e-50, le=1e50)
    sigma_0: float | None = Field(None, ge=1e-50, le=1e50)
    sigma_q: float | None = Field(None, ge=1e-50, le=1e50)
    phi_beta: float | None = Field(None, ge=1e-12, le=1e50)
    candi_means: Annotated[Candidates | None, BeforeValidator(_as_lists)] = None
    Q: list[Annotated[float, Field(ge=0, le=1e100)]] | None = None

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if len({self.sigma is None, self.sigma_0 is None, self.sigma_q is None}) > 1:
            raise ValueError("give sigma, sigma_0 and sigma_q together, or none of them")
        if (self.phi_beta is None) != (self.candi_means is None):
            raise ValueError("give phi_beta and candi_means together, or neither")
        if self.Q is not None and (len(self.Q) != len(self.candi_means or ()) or not any(self.Q)):
            raise ValueError("Q must have one weight for each of candi_means, not all of them 0")
        return self

    @classmethod
    def options_in(cls, sent: Hyperparameters) -> dict[str, Any]:
        lists = {"candi_means": [each.means[:] for each in sent.candi_means], "Q": sent.Q[:]}
        return {field.name: lists.get(field.name, value) for field, value in sent.ListFields()}

    def hyperparameters(self) -> Hyperparameters:
        said = self.model_dump(include=set(FamilyModel.model_fields), exclude_none=True)
        said["candi_means"] = [Hyperparameters.Candidate(means=means) for means in self.candi_means or ()]
        return Hyperparameters(**said)


class Terms(FamilyModel):
    """The options that a server holds for an experiment."""

    algorithm: Algorithm | None = None
    reward: Literal["bounded", "gaussian"] | None = None
    reward_range: Annotated[tuple[Reward, Reward] | None, BeforeValidator(comma_separated)] = None
    goal: Literal["maximize", "minimize"] | None = None
    agents: int | None = Field(None, ge=1, le=limits.MAX_AGENTS)
    horizon: int | None = Field(None, ge=1, le=limits.MAX_HORIZON)
    seed: int | None = Field(None, ge=0, lt=2**63)
    budget: int | None = Field(None, ge=1, le=limits.MAX_HORIZON)
    stop_at: float | None = Field(None, ge=0.5, lt=1)
    tolerance: float | None = Field(None, ge=0)
    rule: str | None = None
    retries: int = Field(8, ge=0, le=1000)
    pull_timeout: Seconds = 900
    lease: Seconds = 10
    patience: Seconds = 120
    live: bool = False
    reward_window: Seconds | None = None
    min_share: float | None = Field(None, ge=0, le=1)
    family: str | None = Field(None, min_length=1, max_length=limits.MAX_NAME_CHARS)

    @property
    def searches(self) -> bool:
        return self.budget is not None or self.stop_at is not None or self.tolerance is not None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        low, high = self.reward_range or (0, 1)
        for_traffic = self.reward_window is not None or self.min_share is not None
        pooled = self.searches or self.live or self.algorithm == "pooled"
        contradictions = {
            "reward_range must be LOW,HIGH with LOW below HIGH": low >= high,
            "gaussian rewards have no reward_range: leave one out": self.reward == "gaussian" and self.reward_range,
            "paper-literal makes Bernoulli trials, so it needs bounded rewards": (
                self.algorithm == "paper-literal" and self.reward == "gaussian"
            ),
            f"budget, stop_at, tolerance and live traffic need the pooled algorithm, not {self.algorithm}": (
                pooled and self.algorithm not in (None, "pooled")
            ),
            "method and the other hyperparameters are for a family: give one": (
                not self.family and self.hyperparameters().ListFields()
            ),
            "a rule is for elimination, not for the pooled algorithm": self.rule and pooled,
            "reward_window and min_share are for live traffic, which has no agents, horizon or budget": (
                for_traffic and not self.live
            ),
            "live traffic has no agents, horizon or budget": self.live and (self.searches or self.horizon),
            "with a reward_window silence counts as 0, so reward_range must include 0": (
                self.reward_window and not low <= 0 <= high
            ),
        }
        for message, applies in contradictions.items():
            if applies:
                raise ValueError(message)
        return self

    def given(self) -> Settings:
        """Only what the user said, and the plain defaults."""
        plain = self.model_dump(include=Terms.model_fields.keys() - FamilyModel.model_fields.keys(), exclude_none=True)
        return Settings(**plain, hyperparameters=self.hyperparameters() if self.family else None)

    def completed(self, *, real: bool, has_sds: bool = False) -> Settings:
        """With every default filled in."""
        gaussian = self.reward == "gaussian" or (has_sds and not self.reward and not self.reward_range)
        defaults: dict[str, Any] = {
            "algorithm": "pooled" if self.searches or self.live else "elimination",
            "reward": "gaussian" if gaussian else "bounded",
            "reward_range": None if gaussian else (0, 1),
            "goal": "maximize",
            "seed": secrets.randbelow(10**9),
            "stop_at": None if self.tolerance is None else 0.95,
        }
        if not self.live:
            defaults["agents"] = DEFAULT_AGENTS
            defaults["horizon"] = self.budget or (DEFAULT_REAL_HORIZON if real else DEFAULT_HORIZON)
        said = self.model_dump(include=set(Terms.model_fields), exclude_none=True)
        return validated(Terms, defaults | said).given()


class Spec(Terms):
    """Every key of a spec file: the terms, and what only the caller's own machine needs."""

    # An arms table, a list of names, or true means by name.
    arms: Path | list[str] | dict[str, float] | None = None
    reward_fn: str | Callable[..., Any] | None = None
    concurrency: int = Field(1, ge=1, le=limits.MAX_CONCURRENCY)
    delay_ms: float = Field(0, ge=0, le=10_000)
    runs: int | None = Field(None, ge=1, le=10**6)
    ray: str | None = None


Model = TypeVar("Model", bound=FamilyModel)


def validated(model: type[Model], options: Mapping[str, Any], origins: Mapping[str, str] | None = None) -> Model:
    """`origins` names the place, such as a file's line, that each option came from."""
    try:
        return model.model_validate(options)
    except ValidationError as error:
        # Of the kinds that an option may be, the one that fitted furthest has the most to say.
        problems = error.errors()
        problem = max(
            (each for each in problems if each["loc"][:1] == problems[0]["loc"][:1]), key=lambda e: len(e["loc"])
        )
    if not problem["loc"]:
        raise InputError(problem["msg"].removeprefix("Value error, "))
    key = str(problem["loc"][0])
    place = f"{origins[key]}: " if origins and key in origins else ""
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key, model.model_fields, n=1)
        fix = f"did you mean {close[0]}?" if close else f"the options are {', '.join(model.model_fields)}"
        raise InputError(f"{place}unknown option {key!r}; {fix}")
    expected = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    expected = re.sub(r"[\d.]{20,}", lambda number: f"{float(number[0]):g}", expected)
    fault = f"has {problem['input']!r:.80}, which" if len(problem["loc"]) > 2 else f"is {options[key]!r:.80}, but"
    raise InputError(f"{place}{key} {fault} {expected[0].lower()}{expected[1:]}")


def terms_of(settings: Settings) -> Terms:
    """Check settings that came over the wire."""
    fields = {field.name: value for field, value in settings.ListFields() if field.name != "hyperparameters"}
    fields |= FamilyModel.options_in(settings.hyperparameters)
    return validated(Terms, fields | {"reward_range": tuple(settings.reward_range) or None})


def gather_options(spec: SpecFile, options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """A spec file's options overlaid with those given directly, and the place of each that came from the file."""
    given = {key: value for key, value in options.items() if value is not None}
    from_file, origins = ({}, {}) if spec is None else _read_options(Path(spec))
    return from_file | given, {key: place for key, place in origins.items() if key not in given}


def spec_for_server(options: dict[str, Any], origins: dict[str, str]) -> Spec:
    """For `create`. A pooled experiment that is given no size is for live traffic."""
    sized = options.keys() & {"agents", "horizon", "budget", "stop_at", "tolerance"}
    pooled = options.get("algorithm") == "pooled" or options.keys() & {"reward_window", "min_share"}
    return validated(Spec, {"live": bool(pooled and not sized)} | options, origins)


def _read_options(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """A spec file's options, and the line of each. Its arms table is looked for beside it."""
    if path.suffix.lower() in (".csv", ".tsv"):
        raise InputError(f"{path} is a table, not a spec file; give it as --arms {path}")
    text = read_text(path)
    try:
        typed = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f'{path}: not valid TOML: {error}; write each line as key = 1 or key = "text"') from None
    if not typed:
        raise InputError(f"{path} has no options; write some, as in agents = 4, or leave the file out")
    lines = {line.partition("=")[0].strip(" \t[]"): number for number, line in enumerate(text.splitlines(), 1)}
    options = {key.replace("-", "_"): value for key, value in typed.items()}
    origins = {key.replace("-", "_"): f"{path}, line {lines.get(key, 1)}" for key in typed}
    if isinstance(options.get("arms"), str):
        options["arms"] = path.parent / options["arms"]
    return options, origins
