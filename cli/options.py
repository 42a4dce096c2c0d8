"""The options that describe an experiment, declared once for every command that takes them.

They arrive as text and are checked by the spec, so a fault reads the same from a file, a flag or Python.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

Command = Callable[..., None]

SpecArgument = Annotated[
    Path | None, typer.Argument(metavar="[SPEC.toml]", help="A file of options.", show_default=False)
]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The experiment's name.")]
ServerOption = Annotated[
    str | None,
    typer.Option("--server", metavar="URL", help="A join URL, or a file that holds one. Default: $BRIGAND_SERVER."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object a line, and nothing else.")]
Out = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Write report.html and its tables here.")]
Data = Annotated[Path, typer.Option("--data", metavar="DIR", help="The server's data folder.")]

# Each option's placeholder and help.
_OPTIONS = {
    "arms": ("FILE", "The arms table. Default: a demo."),
    "agents": ("M", "The number of agents. Default: 4."),
    "horizon": ("T", "Pulls by each agent. Default: 100000, or 1000 with real rewards."),
    "seed": ("N", "Makes a run repeatable. Default: random, and shown."),
    "algorithm": (
        "NAME",
        "elimination (default), paper, paper-literal or pooled; in simulate also central, independent, demab.",
    ),
    "reward": ("KIND", "bounded (default) or gaussian."),
    "reward_range": ("LOW,HIGH", "The range of bounded rewards. Default: 0,1."),
    "goal": ("GOAL", "maximize (default) or minimize."),
    "family": ("NAME", "Start from what this family's experiments taught, and add to it."),
    "budget": ("N", "Search for the best arm with this many calls in all."),
    "stop_at": ("P", "End a search once the winner is this sure."),
    "tolerance": ("X", "For --stop-at: a winner within this much of the best will do."),
    "rule": ("MODULE:CLASS", "An elimination rule of your own."),
    "retries": ("N", "Retries of a failed call before its arm is set aside. Default: 8."),
    "pull_timeout": ("SECONDS", "How long one call may take. Default: 900."),
    "lease": ("SECONDS", "How long an agent may be out of touch before its arms go to others. Default: 10."),
    "patience": ("SECONDS", "How long to wait for another expected agent. Default: 120."),
    "reward_window": ("SECONDS", "Live traffic: a decision with no reward by then counts as 0."),
    "min_share": ("SHARE", "Live traffic: the least share that each arm gets."),
    "reward_fn": ("MODULE:FUNCTION", "Real rewards, from your own function."),
    "concurrency": ("N", "Calls of it that each agent keeps going. Default: 1."),
    "delay_ms": ("MS", "Delay added to each direction of each agent's link."),
    "ray": ("ADDRESS", "Place the work on this Ray cluster."),
    "runs": ("R", "Runs of each combination, with successive seeds. Default: 1 in run, 20 in simulate."),
}
EXPERIMENT = ("arms", "agents", "horizon", "seed", "algorithm", "reward", "reward_range", "goal", "family", "rule")
SEARCH = ("budget", "stop_at", "tolerance")
FAULTS = ("retries", "pull_timeout", "lease", "patience")
AGENT = ("reward_fn", "concurrency", "delay_ms")


def with_options(*names: str) -> Callable[[Command], Command]:
    """Give a command these options. Those that the user typed reach it as the dict `options`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathering(**arguments: Any) -> None:
            options = {name: value for name in names if (value := arguments.pop(name)) is not None}
            command(options=options, **arguments)

        own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
        parameters = [*own, *map(_parameter, names)]
        gathering.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gathering

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    metavar, text = _OPTIONS[name]
    option = typer.Option("--" + name.replace("_", "-"), metavar=metavar, help=text, show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, option]
    )
