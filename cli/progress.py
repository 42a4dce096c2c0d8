"""How things are going, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from brigand.cli.printing import plain
from brigand.common.results import Result
from brigand.proto.experiment_pb2 import Definition

# The pooled algorithm's hundred rounds differ little, so only some are shown.
POOLED_ROUNDS_PER_LINE = 10


@contextmanager
def bar(what: str) -> Iterator[Callable[[int, int], None]]:
    """A progress bar, if there is a terminal to show it on."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(what, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


class RunProgress(ExitStack):
    """A line for each round of a single experiment, or a bar for several."""

    def __init__(self, *, quiet: bool) -> None:
        super().__init__()
        self._quiet, self._awaited = quiet, 0
        self._advance: Callable[[int, int], None] | None = None

    def _say(self, line: str) -> None:
        if not self._quiet and not self._advance:
            print(plain(line), file=sys.stderr)

    def serving(self, server: Any) -> None: ...

    def starting(self, definition: Definition, number: int, of: int) -> None:
        if of > 1:
            self._advance = self._advance or self.enter_context(bar("experiments"))
            self._advance(number - 1, of)
        settings = definition.settings
        size = f"a budget of {settings.budget:,}" if settings.budget else f"{settings.horizon:,} pulls each"
        self._say(f"{settings.algorithm}: {len(definition.arms):,} arms, {settings.agents} agents, {size}")

    def news(self, news: Result) -> None:
        if news.awaited and news.awaited != self._awaited:
            self._say(f"waiting for {news.awaited} more agents")
        self._awaited = news.awaited
        for row in news.rounds:
            for line in _lines(Result(row)):
                self._say(line)
        if news.over:
            self._say("")


def _lines(row: Result) -> Iterator[str]:
    if row.kind == "reallocation":
        kept = str(row.most_held) if row.fewest_held == row.most_held else f"{row.fewest_held} to {row.most_held}"
        yield f"stage 1  burn-in       each agent eliminated alone for {row.steps:,} steps, and kept {kept} arms"
        yield f"stage 2  reallocation  the union of survivors is dealt out     arms left {row.arms_left:,}"
    elif row.kind == "pooled" and row.phase and row.phase % POOLED_ROUNDS_PER_LINE == 0:
        yield f"round {row.phase:<3}  pooled  {row.steps:,} pulls by each agent  arms left {row.arms_left:,}"
    elif row.kind not in ("pooled", "final"):
        theta = "" if row.theta is None else f"θ* {row.theta:.10g}" if abs(row.theta) >= 1e4 else f"θ* {row.theta:#.5g}"
        yield f"stage 2  {row.kind:<14}phase {row.phase:<4}{theta:<30}arms left {row.arms_left:,}"
