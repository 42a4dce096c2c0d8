"""The commands for a fleet across machines: the server, its agents, and creating, watching and steering experiments."""

import gc
import logging
import signal
import threading
from pathlib import Path
from typing import Annotated, Any

import typer

import brigand
from brigand.cli.options import Data, Json, Name, ServerOption, SpecArgument, flags_of, with_options
from brigand.common.errors import ExperimentError, InputError
from brigand.common.rpc.urls import DEFAULT_LISTEN, server_or_default
from brigand.common.spec.options import Spec, own_algorithms
from brigand.report.wording import counted

app = typer.Typer()
arms = typer.Typer(help="Change the arms of a live experiment.", no_args_is_help=True)
app.add_typer(arms, name="arms")

ArmNames = Annotated[list[str], typer.Argument(metavar="ARM...")]


@app.command()
def server(
    data: Data,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="0.0.0.0:7070 lets other machines in.")
    ] = DEFAULT_LISTEN,
    advertise: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The address in the join URLs.")] = None,
    certificate: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own certificate, as PEM.")] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its key.")] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="No TLS and no secrets.")] = False,
    rule: Annotated[list[str] | None, typer.Option(metavar="MODULE:CLASS", help="Allow this rule.")] = None,
    algorithm: Annotated[list[str] | None, typer.Option(metavar="MODULE:CLASS", help="Allow this algorithm.")] = None,
    priors: Annotated[str | None, typer.Option(metavar="URL", help="Use a separate prior service.")] = None,
    pages: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="For the pages and /metrics. Default: the host of --listen, port 7071."),
    ] = None,
    advertise_pages: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The address in page.url.")] = None,
) -> None:
    """Coordinate experiments. Writes DIR/agent.url, DIR/admin.url and DIR/page.url."""
    serve_until_signalled(
        brigand.Server(
            data,
            listen,
            advertise,
            certificate,
            key,
            insecure,
            rule or (),
            priors,
            pages or True,
            advertise_pages,
            algorithms=own_algorithms(",".join(algorithm or ())),
        )
    )


def serve_until_signalled(server: "brigand.Server") -> None:
    from brigand.cli.progress import pages_line

    logging.getLogger("brigand").setLevel(logging.INFO)
    # Calls in flight are not garbage. With 10,000 of them, the default of 700 costs a tenth of the CPU.
    gc.set_threshold(100_000)
    signalled = threading.Event()
    for ending in (signal.SIGTERM, signal.SIGINT):
        signal.signal(ending, lambda *_: signalled.set())
    with server:
        data = Path(server.data)
        print(f"Serving at {server.address}. Join URLs: {data / 'agent.url'}, {data / 'admin.url'}")
        if server.page_url:
            print(pages_line(server))
        while not signalled.wait(0.2):
            pass


@app.command()
@with_options
def create(options: dict[str, Any], name: Name, spec: SpecArgument = None, server: ServerOption = None) -> None:
    """Create an experiment on a server.

    --algorithm pooled with no --agents, --horizon or --budget makes one for live traffic.
    """
    with brigand.Client(server) as client:
        client.create(name, spec, **options)
    print(f"Created {name}.")


@app.command()
@with_options
def agent(options: dict[str, Any], name: Name, spec: SpecArgument = None, server: ServerOption = None) -> None:
    """Be one agent of an experiment, until it ends; and of those that follow it under `brigand run --server`."""
    from brigand.common.algorithms.registry import allow_algorithm
    from brigand.common.spec.validation import gather_options, validated

    logging.getLogger("brigand").setLevel(logging.INFO)
    given, origins = gather_options(spec, options)
    for algorithm in own_algorithms(given.pop("algorithm", None)):
        allow_algorithm(algorithm)
    # A spec's other keys are the experiment's, and may be lists.
    own = validated(Spec, {key: given[key] for key in given.keys() & set(flags_of("agent"))}, origins)
    url = server_or_default(server)
    with brigand.Client(url) as client:
        for each in client.series(name):
            brigand.Worker(each, url, own.reward_fn, own.concurrency, own.delay_ms, own.rule).run()


@app.command()
def status(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", show_default=False)] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Follow it until it ends.")] = False,
    server: ServerOption = None,
    json: Json = False,
) -> None:
    """Show an experiment's result so far, or list all experiments."""
    from brigand.cli import printing, progress

    if wait and name is None:
        raise InputError("--wait needs the NAME of an experiment")
    with brigand.Client(server) as client:
        if name is None:
            printing.print_listing(client.experiments(), json=json)
            return
        with progress.RunProgress(quiet=json or not wait) as observer:
            result = client.wait(name, observer.news) if wait else client.status(name)
    printing.print_results(result, json=json)
    if wait and result.get("failure"):
        raise ExperimentError(result.failure)


@app.command()
def report(
    name: Name,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")],
    server: ServerOption = None,
) -> None:
    """Write an experiment's page, as DIR/report.html, and its tables as CSV and JSON."""
    from brigand.cli.progress import reporter

    write = reporter(out)
    with brigand.Client(server) as client:
        result, calls = client.status(name, details=True), client.calls(name)
    write(brigand.Result(result, call_table=calls) if calls else result)


@app.command()
def stop(
    name: Name,
    winner: Annotated[str | None, typer.Option(metavar="ARM", help="Default: the best arm, if one clearly is.")] = None,
    server: ServerOption = None,
) -> None:
    """End all pulls, or send all live traffic to the winner."""
    with brigand.Client(server) as client:
        client.stop(name, winner)
    print(f"Stopped {name}.")


@app.command()
def resume(name: Name, server: ServerOption = None) -> None:
    """Undo `stop` on live traffic: share it among the arms again."""
    with brigand.Client(server) as client:
        client.resume(name)
    print(f"Resumed {name}.")


@app.command()
def delete(name: Name, server: ServerOption = None) -> None:
    """Delete an experiment and its data."""
    with brigand.Client(server) as client:
        client.delete(name)
    print(f"Deleted {name}.")


@arms.command()
def add(name: Name, names: ArmNames, server: ServerOption = None) -> None:
    """Add arms, or bring retired ones back."""
    with brigand.Client(server) as client:
        client.change_arms(name, add=names)
    print(f"Added {counted(len(names), 'arm')} to {name}.")


@arms.command()
def retire(name: Name, names: ArmNames, server: ServerOption = None) -> None:
    """Give arms no more traffic. Their counts, and late rewards, are kept."""
    with brigand.Client(server) as client:
        client.change_arms(name, retire=names)
    print(f"Retired {counted(len(names), 'arm')} of {name}.")


@arms.command()
def min_share(
    name: Name, share: Annotated[float, typer.Argument(metavar="SHARE")], server: ServerOption = None
) -> None:
    """Give every arm at least this share of traffic, such as 0.05."""
    with brigand.Client(server) as client:
        client.change_arms(name, min_share=share)
    print(f"Each arm of {name} now gets at least {100 * share:g}% of the traffic.")


@app.command()
def backup(data: Data, target: Annotated[Path, typer.Argument(metavar="NEW_DIR")]) -> None:
    """Copy a data folder, even while it is served. To restore, start a server on the copy."""
    from brigand.server.storage.backup import back_up

    back_up(data, target)
    print(f"Backed up to {target}.")


@app.command()
def rotate(data: Data) -> None:
    """Replace a server's secrets, and write new join URLs and a new page.url."""
    from brigand.server.identity import replace_secrets

    replace_secrets(data)
    when = "" if (data / "agent.url").exists() else ", once a server has started"
    print(f"The old join URLs are void. New ones{when}: {data / 'agent.url'}, {data / 'admin.url'}")
    print("Back up again: earlier backups hold the old secrets, and would bring them back.")
