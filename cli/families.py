"""The commands for families: what earlier experiments taught."""

from pathlib import Path
from typing import Annotated

import typer

import brigand
from brigand.cli.fleet import serve_until_signalled
from brigand.cli.options import Data, Json
from brigand.common.results import Result
from brigand.report import wording

app = typer.Typer(help="Show, seed or forget what families of experiments have learned.", no_args_is_help=True)

LISTEN = "127.0.0.1:7072"
ARMS_SHOWN = 200
Family = Annotated[str, typer.Argument(metavar="NAME", help="The family's name.")]
ServerOption = Annotated[
    str | None,
    typer.Option(
        "--server",
        metavar="URL",
        help="A join URL, or a file that holds one. Default: $BRIGAND_SERVER, or else the families of `brigand run`.",
    ),
]


@app.command("list")
def list_(server: ServerOption = None, json: Json = False) -> None:
    """List the families."""
    from brigand.cli import printing
    from brigand.lab.home import open_families

    with open_families(server) as families:
        found = families.list()
    if json:
        printing.print_json(found)
    elif found:
        rows = ((family.name, family.reward, f"{family.tasks:,}", f"{family.arms:,}") for family in found)
        printing.print_table(("family", "reward", "tasks", "arms"), rows, text_columns=2)
    else:
        print("There are no families.")


@app.command()
def show(
    name: Family,
    simulated: Annotated[
        bool | None,
        typer.Option("--simulated/--real", help="Which experiments' prior. Default: real, unless all were simulated."),
    ] = None,
    server: ServerOption = None,
    json: Json = False,
) -> None:
    """Show each arm's learned prior, and what it is worth in pulls."""
    from brigand.cli import printing
    from brigand.lab.home import open_families

    with open_families(server) as families:
        family = families.show(name, simulated=simulated)
    if json:
        printing.print_json([family])
        return
    sources = f"{family.real:,} real, {family.simulated:,} simulated, {family.imported:,} imported"
    print(f"{name}: {family.reward} rewards, {wording.counted(family.tasks, 'task')} ({sources}).")
    subject = f"The prior for {family.prior_for} experiments"
    if not family.new_arm:
        print(f"{subject} is flat until a task of that kind has pulled two arms.")
    else:
        print(f"{subject}{', as shares of the reward range' if family.reward == 'bounded' else ''}:\n")
        shown = [*list(family.priors.items())[:ARMS_SHOWN], ("(a new arm)", family.new_arm)]
        printing.print_table(("arm", "mean", "sd", "worth in pulls"), (_row(*arm) for arm in shown))
    if len(family.priors) > ARMS_SHOWN:
        print(f"and {len(family.priors) - ARMS_SHOWN:,} more, which --json gives")


def _row(arm: str, prior: Result) -> tuple[str, ...]:
    mean, _ = wording.estimate(prior.mean, [0, prior.sd])
    return arm, mean, f"{prior.sd:.2g}", wording.amount(prior.worth)


@app.command("import")
def import_(
    name: Family,
    table: Annotated[Path, typer.Argument(metavar="FILE", help="With the columns task, arm, successes and trials.")],
    columns: Annotated[str | None, typer.Option(metavar="ROLE=TITLE,...", help="Which column is which.")] = None,
    server: ServerOption = None,
    json: Json = False,
) -> None:
    """Seed a family from a table of past experiments. A task that it already has is replaced."""
    from brigand.cli import printing
    from brigand.lab.home import open_families

    with open_families(server) as families:
        tasks = families.import_table(name, table, columns)
    if json:
        printing.print_json([tasks])
    else:
        added = wording.counted(tasks.added, "task")
        print(f"{name}: {added} added, {tasks.replaced:,} replaced, {tasks.unchanged:,} unchanged.")


@app.command()
def forget(name: Family, server: ServerOption = None, json: Json = False) -> None:
    """Delete a family. Experiments that have already begun add nothing to it afterwards."""
    from brigand.cli import printing
    from brigand.lab.home import open_families

    with open_families(server) as families:
        families.forget(name)
    if json:
        printing.print_json([Result(name=name, forgotten=True)])
    else:
        print(f"Forgot {name}.")


@app.command()
def serve(
    data: Data,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="0.0.0.0:7072 lets other machines in.")] = LISTEN,
    advertise: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The address in the join URLs.")] = None,
) -> None:
    """Be a prior service of its own, for `brigand server --priors`. Writes DIR/agent.url and DIR/admin.url."""
    serve_until_signalled(brigand.Server(data, listen, advertise))
