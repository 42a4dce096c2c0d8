"""The commands that play whole experiments here: run and simulate."""

from typing import Any

import typer

from brigand.cli.options import Json, Out, SpecArgument, with_options

app = typer.Typer()


@app.command()
@with_options
def run(options: dict[str, Any], spec: SpecArgument = None, json: Json = False, out: Out = None) -> None:
    """Run a server and M agent processes here; with no arguments, a demo.

    --algorithm, --agents, --horizon, --budget, --rounds, --rule, --method and --delay-ms take lists,
    as in --agents 2,8,32.
    """
    from brigand.cli import printing, progress
    from brigand.lab import launcher

    report = progress.reporter(out)
    try:
        with progress.RunProgress(quiet=json) as observer:
            results = launcher.run(spec, observer=observer, folder=out, **options)
    except BaseException as error:
        results = getattr(error, "result", None)
        raise
    finally:
        if results:
            printing.print_results(results, json=json)
            report(results)


@app.command()
@with_options
def simulate(options: dict[str, Any], spec: SpecArgument = None, json: Json = False, out: Out = None) -> None:
    """Play the same protocol many times with no network.

    --algorithm, --agents, --horizon, --budget, --rounds, --rule and --method take lists,
    as in --algorithm elimination,pooled,central.
    """
    from brigand.cli import printing, progress
    from brigand.lab import simulation

    report = progress.reporter(out)
    with progress.bar("runs") as advance:
        results = simulation.simulate(spec, progress=advance, **options)
    printing.print_results(results, json=json)
    report(results)
