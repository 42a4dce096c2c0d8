"""Every option, declared once: its type, default, bounds and help. Flags, spec keys and keywords all come from here.

These are plain dataclasses, so that `brigand --help` loads nothing else. `validation.py` checks values against them.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from brigand.common import limits

BASELINES = ("central", "independent", "demab")
ALGORITHMS = ("elimination", "paper", "paper-literal", "pooled", "dpe2", *BASELINES)
SpecFile = str | os.PathLike[str] | None

DEFAULT_AGENTS = 4
DEFAULT_HORIZON = 100_000
# Real pulls cost time or money, so their default ceiling is low.
DEFAULT_REAL_HORIZON = 1_000

_EXPERIMENTS, _FLEETS = "run simulate create", "run create"
_SECONDS: dict[str, Any] = {"gt": 0, "le": limits.MAX_SECONDS}
_SCALE: dict[str, Any] = {"ge": 1e-50, "le": 1e50}


class TableInMemory:
    """A frame or a list of dicts, marked so that it is not taken for a list of names."""

    def __init__(self, table: Any) -> None:
        self.table = table


def option(commands: str = "", metavar: str = "", help: str = "", default: Any = None, **rules: Any) -> Any:
    """A field that is a flag of these `commands`. `rules` are pydantic's bounds, and `parse`, which goes first."""
    flag = {
        "commands": commands.split(),
        "metavar": metavar,
        "help": help + (f" Default: {default}." if default else ""),
    }
    return field(default=default, metadata=flag | rules)


def comma_separated(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def own_algorithms(value: Any) -> list[str]:
    """Of an algorithm or a list of them, those that are the user's code."""
    listed = comma_separated(value)
    return [name for name in listed if isinstance(name, str) and ":" in name] if isinstance(listed, list) else []


def _class_by_name(value: Any) -> Any:
    return f"{value.__module__}:{value.__qualname__}" if isinstance(value, type) else value


def titles_by_role(value: Any) -> Any:
    """A comma starts the next pair only if a role follows it, so a title may hold commas."""
    if not isinstance(value, str):
        return value
    pairs = [pair.split("=", 1) for pair in re.split(r",(?=\s*\w+\s*=)", value)]
    return {pair[0].strip(): pair[1].strip() for pair in pairs} if min(map(len, pairs)) == 2 else value


def _as_lists(value: Any) -> Any:
    """A candidate that is one number holds for every arm."""
    return [[each] if isinstance(each, int | float) else each for each in value] if isinstance(value, list) else value


@dataclass(frozen=True)
class FamilyOptions:
    """Explicit values for a family's model, named as on the Meta-TS page. Those left out are learned."""

    __pydantic_config__: ClassVar = {"extra": "forbid", "allow_inf_nan": False, "arbitrary_types_allowed": True}

    method: Literal["ada-ts", "meta-ts"] | None = option(
        _EXPERIMENTS, "NAME", "How a family learns: ada-ts (default) or meta-ts; in simulate also oracle and none."
    )
    sigma: float | None = option(**_SCALE)
    sigma_0: float | None = option(**_SCALE)
    sigma_q: float | None = option(**_SCALE)
    phi_beta: float | None = option(ge=1e-12, le=1e50)
    candi_means: list[list[float]] | None = option(parse=_as_lists, min_length=1, max_length=1_000)
    Q: list[float] | None = None

    def contradictions(self) -> dict[str, object]:
        """Each fault that options can have together, and whether these have it."""
        candidates, weights = self.candi_means or [], self.Q
        return {
            "give sigma, sigma_0 and sigma_q together, or none of them": (
                len({self.sigma is None, self.sigma_0 is None, self.sigma_q is None}) > 1
            ),
            "give phi_beta and candi_means together, or neither": (self.phi_beta is None) == bool(candidates),
            "candi_means must be greater than 0 and less than 1": not all(
                means and min(means) > 0 and max(means) < 1 for means in candidates
            ),
            "Q must have one weight for each of candi_means, none negative and not all 0": weights is not None
            and not (len(weights) == len(candidates) > 0 and min(weights) >= 0 and 0 < max(weights) <= 1e100),
        }


@dataclass(frozen=True)
class ExperimentOptions(FamilyOptions):
    """The options that a server holds for an experiment."""

    agents: int | None = option(_EXPERIMENTS, "M", "The number of agents. Default: 4.", ge=1, le=limits.MAX_AGENTS)
    horizon: int | None = option(
        _EXPERIMENTS,
        "T",
        "Pulls by each agent. Default: 100000, or 1000 with real rewards.",
        ge=1,
        le=limits.MAX_HORIZON,
    )
    seed: int | None = option(_EXPERIMENTS, "N", "Makes a run repeatable. Default: random, and shown.", ge=0, lt=2**63)
    algorithm: str | None = option(
        f"{_EXPERIMENTS} agent",
        "NAME",
        "elimination (default), paper, paper-literal, pooled, dpe2, or your own as module:Class; "
        "in simulate also central, independent and demab.",
        parse=_class_by_name,
        max_length=200,
    )
    reward: Literal["bounded", "gaussian"] | None = option(_EXPERIMENTS, "KIND", "bounded (default) or gaussian.")
    reward_range: tuple[float, float] | None = option(
        _EXPERIMENTS, "LOW,HIGH", "The range of bounded rewards. Default: 0,1.", parse=comma_separated
    )
    goal: Literal["maximize", "minimize"] | None = option(_EXPERIMENTS, "GOAL", "maximize (default) or minimize.")
    family: str | None = option(
        _EXPERIMENTS,
        "NAME",
        "Start from what this family's experiments taught, and add to it.",
        min_length=1,
        max_length=limits.MAX_NAME_CHARS,
    )
    rule: str | None = option(
        f"{_EXPERIMENTS} agent", "MODULE:CLASS", "An elimination rule of your own.", parse=_class_by_name
    )
    rounds: int | None = option(
        _EXPERIMENTS, "N", "How often the pooled algorithm talks. Default: up to 100.", ge=2, le=10**5
    )

    budget: int | None = option(
        _EXPERIMENTS, "N", "Search for the best arm with this many calls in all.", ge=1, le=limits.MAX_HORIZON
    )
    stop_at: float | None = option(_EXPERIMENTS, "P", "End a search once the winner is this sure.", ge=0.5, lt=1)
    tolerance: float | None = option(_EXPERIMENTS, "X", "For --stop-at: a winner this near the best will do.", ge=0)
    top: int | None = option(_EXPERIMENTS, "K", "Search for the best K arms.", ge=1, le=limits.MAX_ARMS)

    retries: int = option(_FLEETS, "N", "Retries of a failed call, outside an outage.", 8, ge=0, le=1000)
    pull_timeout: float = option(_FLEETS, "SECONDS", "How long one call may take.", 900, **_SECONDS)
    lease: float = option(_FLEETS, "SECONDS", "How long a silent agent keeps its work.", 10, **_SECONDS)
    patience: float = option(_FLEETS, "SECONDS", "How long to wait for another expected agent.", 120, **_SECONDS)

    live: bool = False
    reward_window: float | None = option(
        "create", "SECONDS", "Live traffic: a decision with no reward by then counts as 0.", **_SECONDS
    )
    min_share: float | None = option("create", "SHARE", "Live traffic: the least share of each arm.", ge=0, le=1)
    control: str | None = option("create", "ARM", "Live traffic: the arm over which lift is measured.", min_length=1)

    @property
    def searches(self) -> bool:
        return any(value is not None for value in (self.budget, self.stop_at, self.tolerance, self.top))

    def contradictions(self) -> dict[str, object]:
        low, high = self.reward_range or (0, 1)
        for_traffic = any(value is not None for value in (self.reward_window, self.min_share, self.control))
        pooled = self.searches or self.live or self.rounds or self.algorithm == "pooled"
        return super().contradictions() | {
            f"algorithm is {self.algorithm!r:.80}, but should be {str(ALGORITHMS)[1:-1]} or module:Class": (
                self.algorithm not in (None, *ALGORITHMS) and not own_algorithms(self.algorithm)
            ),
            "reward_range must be LOW,HIGH with LOW below HIGH": low >= high,
            f"reward_range must be within ±{limits.MAX_REWARD:g}": max(-low, high) > limits.MAX_REWARD,
            "gaussian rewards have no reward_range: leave one out": self.reward == "gaussian" and self.reward_range,
            "paper-literal makes Bernoulli trials, so it needs bounded rewards": (
                self.algorithm == "paper-literal" and self.reward == "gaussian"
            ),
            f"a search, rounds and live traffic need the pooled algorithm, not {self.algorithm}": (
                pooled and self.algorithm not in (None, "pooled")
            ),
            "method and the other hyperparameters are for a family: give one": (
                not self.family and (self.method or self.sigma or self.phi_beta)
            ),
            "rounds is for the pooled algorithm with a horizon": (
                self.rounds and (self.searches or self.live or self.algorithm not in (None, "pooled"))
            ),
            f"a rule is for elimination, not for {'the pooled algorithm' if pooled else self.algorithm}": self.rule
            and (pooled or self.algorithm not in (None, "elimination", "paper", "paper-literal", "demab")),
            "reward_window, min_share and control are for live traffic, which has no agents, horizon or budget": (
                for_traffic and not self.live
            ),
            "live traffic has no agents, horizon or budget": self.live
            and (self.searches or self.horizon or self.agents),
            "with a reward_window silence counts as 0, so reward_range must include 0": (
                self.reward_window and not low <= 0 <= high
            ),
        }


@dataclass(frozen=True)
class Spec(ExperimentOptions):
    """Every key of a spec file: the experiment's options, and what only the caller's own machine needs."""

    # An arms table, a list of names, or true means by name.
    arms: Path | list[str] | dict[str, float] | TableInMemory | None = option(
        _EXPERIMENTS, "FILE", "The arms table (CSV, .xlsx or JSON Lines), or names, as in a,b,c. Default: a demo."
    )
    columns: dict[str, str] | None = option(
        _EXPERIMENTS,
        "ROLE=TITLE,...",
        "Which column is which, as in arm=Variant,trials=Visitors.",
        parse=titles_by_role,
    )
    # A table's path, or any sequence, whose items reach the reward function as they are.
    cases: Any = option(_EXPERIMENTS, "FILE", "Search on these test cases, a CSV or JSON Lines file.")
    resume: bool = option(_FLEETS, "", "Go on with a run that was interrupted, or that has more to spend.", False)
    tasks: int | None = option("simulate", "N", "Draw this many tasks from the spec's meta-prior.", ge=1, le=100_000)
    reward_fn: str | Callable[..., Any] | None = option("run agent", "MODULE:FUNCTION", "Your own reward function.")
    concurrency: int = option(
        "run agent", "N", "Calls of it that each agent keeps going.", 1, ge=1, le=limits.MAX_CONCURRENCY
    )
    delay_ms: float = option("run agent", "MS", "Delay added to each direction of each link.", 0, ge=0, le=10_000)
    runs: int | None = option(
        "run simulate",
        "R",
        "Runs of each combination, with successive seeds. Default: 1, or 20 in simulate.",
        ge=1,
        le=10**6,
    )
    ray: str | None = option("run simulate", "ADDRESS", "Place the work on this Ray cluster.")
    server: str | Path | None = option("run", "URL", "Play on this server, with agents that you start elsewhere.")
    name: str = option("run", "NAME", "What those agents are to be given.", "run")

    @property
    def searches(self) -> bool:
        return super().searches or self.cases is not None
