"""The command that serves live traffic over HTTP."""

from pathlib import Path
from typing import Annotated

import typer

from brigand.cli.options import ServerOption
from brigand.common.rpc.urls import server_or_default

app = typer.Typer()


@app.command()
def gateway(
    server: ServerOption = None,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Beyond loopback it needs TLS.")] = "127.0.0.1:7073",
    certificate: Annotated[Path | None, typer.Option(metavar="FILE", help="Its certificate, as PEM.")] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="That certificate's key.")] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="No TLS beyond loopback either. The secret is still needed.")
    ] = False,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Append decisions and rewards to this.")] = None,
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", file_okay=False, help="For what must outlast a restart while the server is down."),
    ] = None,
) -> None:
    """Serve a server's live experiments over HTTP, as JSON and to OpenFeature clients."""
    from brigand.gateway.serving import serve

    def started(url: str) -> None:
        print(f"Serving at {url}. The calls are described at {url}/openapi.json")

    serve(
        server_or_default(server),
        listen,
        certificate=certificate,
        key=key,
        insecure=insecure,
        log=log,
        state=state,
        on_start=started,
    )
