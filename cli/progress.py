"""How things are going, on standard error."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from brigand.cli.printing import plain
from brigand.common.results import ELIMINATION_ROUNDS, Result
from brigand.proto.experiment_pb2 import Definition
from brigand.report.wording import counted

if TYPE_CHECKING:
    from brigand.server.serving import Server

# Outside elimination, rounds differ little, so only some are shown.
ROUNDS_PER_LINE = 10
CALLS_GROWTH_PER_LINE = 1.25


@contextmanager
def bar(what: str) -> Iterator[Callable[[int, int], None]]:
    """A progress bar, if there is a terminal to show it on."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(what, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


def reporter(out: Path | None) -> Callable[[Result | list[Result]], None]:
    """Checks the folder, if there is one, before the work begins; and gives the function that writes the report."""
    if out is None:
        return lambda _: None
    from brigand.report.folder import prepare_folder
    from brigand.report.writer import write_report

    prepare_folder(out)
    return lambda results: print(plain(f"Wrote {write_report(results, out)} and its tables."), file=sys.stderr)


def pages_line(server: "Server") -> str:
    """Never with the secret, since what is printed ends up in logs."""
    from brigand.server.identity import PAGE_FILE

    locked = str(server.page_url).startswith("https:")
    hint = f" (the whole link, with its secret, is in {Path(server.data, PAGE_FILE)})" if locked else ""
    return f"Live pages: {server.page_url}{hint}"


class RunProgress(ExitStack):
    """A line for each round of a single experiment, or a bar for several."""

    def __init__(self, *, quiet: bool) -> None:
        super().__init__()
        self._quiet, self._awaited = quiet, 0
        # The calls at the last line that told of them. Once there are rounds to tell of, no more do.
        self._spent = 0.0
        self._advance: Callable[[int, int], None] | None = None

    def _say(self, line: str) -> None:
        if not self._quiet and not self._advance:
            print(plain(line), file=sys.stderr)

    def serving(self, server: "Server") -> None:
        if server.page_url:
            print(plain(pages_line(server)), file=sys.stderr)

    def starting(self, definition: Definition, number: int, of: int) -> None:
        if of > 1:
            self._advance = self._advance or self.enter_context(bar("experiments"))
            self._advance(number - 1, of)
        settings = definition.settings
        size = f"a budget of {settings.budget:,}" if settings.budget else f"{settings.horizon:,} pulls each"
        if definition.cases.names and not settings.budget:
            size = counted(len(definition.cases.names), "case")
        self._spent = 0
        fleet = f"{counted(len(definition.arms), 'arm')}, {counted(settings.agents, 'agent')}"
        self._say(f"{'search' if settings.budget or settings.stop_at else settings.algorithm}: {fleet}, {size}")

    def news(self, news: Result) -> None:
        if news.awaited and news.awaited != self._awaited:
            self._say(f"waiting for {counted(news.awaited, 'more agent')}")
        self._awaited = news.awaited
        # These tell of trouble, so they are shown even beside a bar or JSON.
        for notice in news.get("notices", ()):
            print(*map(plain, notice.splitlines()), sep="\n", file=sys.stderr)
        for row in news.rounds:
            for line in _lines(Result(row)):
                self._say(line)
        if news.rounds:
            self._spent = math.inf
        elif news.get("spent", 0) > CALLS_GROWTH_PER_LINE * self._spent and not news.over:
            self._spent = news.spent
            self._say(counted(news.spent, "call"))
        if news.over:
            self._say("")


def _lines(row: Result) -> Iterator[str]:
    if row.kind == "reallocation":
        kept = ("" if row.fewest_held == row.most_held else f"{row.fewest_held:,} to ") + counted(row.most_held, "arm")
        yield f"stage 1  burn-in       each agent played alone for {row.steps:,} steps, and kept {kept}"
        yield f"stage 2  reallocation  the union of survivors is dealt out     arms left {row.arms_left:,}"
    elif row.kind == "pooled" and row.phase and row.phase % ROUNDS_PER_LINE == 0:
        yield f"round {row.phase:<3}  pooled  {row.steps:,} pulls by each agent  arms left {row.arms_left:,}"
    elif row.kind == "exchange" and (row.round < ROUNDS_PER_LINE or row.round % ROUNDS_PER_LINE == 0):
        yield f"round {row.round:<3}  {counted(row.steps, 'pull')} by each agent"
    elif row.kind in ELIMINATION_ROUNDS:
        theta = "" if row.theta is None else f"θ* {row.theta:.10g}" if abs(row.theta) >= 1e4 else f"θ* {row.theta:#.5g}"
        yield f"stage 2  {row.kind:<14}phase {row.phase:<4}{theta:<30}arms left {row.arms_left:,}"
