"""The `brigand` command. Each subcommand imports what it needs when it runs, which keeps `--help` quick."""

import io
import logging
import signal
import sys
import time
from typing import Annotated

import typer

from brigand.cli import families, fleet, gateway, lab
from brigand.common.errors import BrigandError, InputError

UNWINDING_S = 5
_signalled_at: list[float] = []

app = typer.Typer(
    help="Thompson sampling for a fleet: every machine decides locally, and all learn as one.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(lab.app)
app.add_typer(fleet.app)
app.add_typer(gateway.app)
app.add_typer(families.app, name="family")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"brigand {version('brigand')}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None: ...


def _unwind(ending: int, _: object) -> None:
    """So that a run gives its result and cleans up. A repeat that comes too soon for that is passed over."""
    if not _signalled_at or time.monotonic() - _signalled_at[0] > UNWINDING_S:
        _signalled_at[:] = [time.monotonic()]
        sys.exit(128 + ending)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    logging.basicConfig(format="brigand: %(message)s")
    for ending in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(ending) is not signal.SIG_IGN:
            signal.signal(ending, _unwind)
    try:
        app(prog_name="brigand")
    except (BrigandError, OSError) as error:
        from brigand.cli.printing import plain

        print(f"brigand: {plain(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
