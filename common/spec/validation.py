"""Options as users give them, from a file, flags or Python: gathered and checked, with one line for any fault."""

import difflib
import logging
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import EnumType
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from brigand.common.errors import InputError
from brigand.common.spec.arm_names import name_of
from brigand.common.spec.options import FamilyOptions, Spec, SpecFile, TableInMemory, comma_separated
from brigand.common.spec.tables.sources import SUFFIXES, is_table
from brigand.common.spec.tables.text import normalize_name, read_text

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=FamilyOptions)
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def validated(model: type[Model], options: Mapping[str, Any], origins: Mapping[str, str] | None = None) -> Model:
    """`origins` names the place, such as a file's line, that each option came from."""
    declared = model.__dataclass_fields__
    parsers = {key: each.metadata["parse"] for key, each in declared.items() if "parse" in each.metadata}
    parsers["arms"] = _arms
    try:
        checked: Model = _adapter(model).validate_python(
            {key: parsers[key](value) if key in parsers else value for key, value in options.items()}
        )
    except ValidationError as error:
        raise _refusal(error, declared, options, origins or {}) from None
    for fault, applies in checked.contradictions().items():
        if applies:
            raise InputError(fault)
    return checked


def _arms(value: Any, folder: Path = Path()) -> Any:
    """Text is a table's path or, if it has commas and cannot be one, a list of names."""
    if is_table(value):
        return TableInMemory(value)
    if isinstance(value, list | tuple | range | EnumType):
        return list(map(name_of, cast(Iterable[object], value)))
    if isinstance(value, Mapping):
        means = {name_of(arm): mean for arm, mean in value.items()}
        if len(means) < len(value):
            raise InputError("two of the arms have the same name; give each a name of its own")
        return means
    if not isinstance(value, str):
        return value
    # Unlike Path's method, this one does not raise for a long list.
    if "," not in value or value.lower().endswith(SUFFIXES) or os.path.exists(folder / value):  # noqa: PTH110
        return folder / value
    return comma_separated(normalize_name(value))


def _refusal(
    error: ValidationError, declared: Collection[str], options: Mapping[str, Any], origins: Mapping[str, str]
) -> InputError:
    # Of the kinds that an option may be, the one that fitted furthest has the most to say.
    problems = error.errors()
    problem = max((each for each in problems if each["loc"][:1] == problems[0]["loc"][:1]), key=lambda e: len(e["loc"]))
    key = str(problem["loc"][0])
    place = f"{origins[key]}: " if key in origins else ""
    if key not in declared:
        close = difflib.get_close_matches(key, declared, n=1)
        fix = f"did you mean {close[0]}?" if close else f"the options are {', '.join(declared)}"
        return InputError(f"{place}unknown option {key!r}; {fix}")
    expected = problem["msg"].removeprefix("Input ")
    expected = re.sub(r"[\d.]{20,}", lambda number: f"{float(number[0]):g}", expected)
    fault = f"has {problem['input']!r:.80}, which" if len(problem["loc"]) > 2 else f"is {options[key]!r:.80}, but"
    return InputError(f"{place}{key} {fault} {expected[0].lower()}{expected[1:]}")


def gather_options(spec: SpecFile, options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """A spec file's options overlaid with those given directly, and the place of each that came from the file."""
    given = {key: value for key, value in options.items() if value is not None}
    from_file, origins = ({}, {}) if spec is None else _read_options(Path(spec))
    return from_file | given, {key: place for key, place in origins.items() if key not in given}


def check_effects(command: str, options: Mapping[str, Any], origins: Mapping[str, str]) -> None:
    """Refuse an option that would do nothing. A spec file may serve several commands, so its keys get a warning."""
    simulated = command == "run" and not (options.get("reward_fn") or options.get("server"))
    for key, declared in Spec.__dataclass_fields__.items():
        commands = declared.metadata.get("commands")
        if not commands or key not in options or (declared.default is not None and options[key] == declared.default):
            continue
        # A reward function tells `create` that rewards will be real.
        if command not in commands and (command, key) != ("create", "reward_fn"):
            why = f"is not for `brigand {command}`, but for {' and '.join(commands)}"
        elif simulated and key in ("concurrency", "retries", "pull_timeout"):
            why = "is for real calls, and there is no reward_fn"
        elif options.get("live") and key in ("retries", "pull_timeout", "lease", "patience", "resume", "reward_fn"):
            why = "is not for live traffic"
        else:
            continue
        if key not in origins:
            raise InputError(f"{key} {why}; leave it out")
        log.warning("%s: %s %s, so it is passed over", origins[key], key, why)


def spec_for_server(options: dict[str, Any], origins: dict[str, str]) -> Spec:
    """For `create`. A pooled experiment that is given no size is for live traffic."""
    sized = options.keys() & {"agents", "horizon", "budget", "stop_at", "tolerance", "top", "cases", "rounds"}
    pooled = options.get("algorithm") == "pooled" or options.keys() & {"reward_window", "min_share", "control"}
    options = {"live": bool(pooled and not sized)} | options
    spec = validated(Spec, options, origins)
    check_effects("create", options, origins)
    return spec


def _read_options(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """A spec file's options, and the line of each. Its tables and reward function are looked for beside it."""
    if path.suffix.lower() in SUFFIXES:
        raise InputError(f"{path} is a table, not a spec file; give it as --arms {path}")
    text = read_text(path)
    try:
        typed = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        advice = 'write each line as key = 1 or key = "text"'
        raise InputError(f"{path}: not valid TOML: {error}, in {line[:80]!r}; {advice}") from None
    if not typed:
        raise InputError(f"{path} has no options; write some, as in agents = 4, or leave the file out")
    lines = {line.partition("=")[0].strip(" \t[]"): number for number, line in enumerate(text.splitlines(), 1)}
    options = {key.replace("-", "_"): value for key, value in typed.items()}
    origins = {key.replace("-", "_"): f"{path}, line {lines.get(key, 1)}" for key in typed}
    if isinstance(options.get("arms"), str):
        options["arms"] = _arms(options["arms"], path.parent)
    if isinstance(options.get("cases"), str):
        options["cases"] = path.parent / options["cases"]
    if isinstance(options.get("reward_fn"), str):
        options["reward_fn"] = f"{path.parent}/./{options['reward_fn']}"
    return options, origins
