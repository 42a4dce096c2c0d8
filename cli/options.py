"""The arguments that commands share, and the flags that come from the declared options.

Those arrive as text and are checked by the spec, so a fault reads the same from a file, a flag or Python.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from brigand.common.spec.options import Spec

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


def flags_of(command: str) -> dict[str, Field[Any]]:
    return {each.name: each for each in fields(Spec) if command in each.metadata.get("commands", ())}


def with_options(command: Command) -> Command:
    """Give a command the options that name it. Those that the user typed reach it as the dict `options`."""
    flags = flags_of(command.__name__).values()

    @functools.wraps(command)
    def gathering(**arguments: Any) -> None:
        options = {flag.name: value for flag in flags if (value := arguments.pop(flag.name)) is not None}
        command(options=options, **arguments)

    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
    parameters = [*own, *map(_parameter, flags)]
    gathering.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathering


def _parameter(flag: Field[Any]) -> inspect.Parameter:
    """One with no placeholder is a switch."""
    metavar, text = flag.metadata["metavar"], flag.metadata["help"]
    option = typer.Option("--" + flag.name.replace("_", "-"), metavar=metavar or None, help=text, show_default=False)
    annotation = Annotated[str | None, option] if metavar else Annotated[bool | None, option]
    return inspect.Parameter(flag.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
