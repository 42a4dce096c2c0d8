"""Results on standard output, for people or as JSON. Users' text is never read as markup or as terminal codes."""

import json as jsonlib
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

from brigand.common.results import Result
from brigand.report import wording
from brigand.report.sweeps.summary import Sweep
from brigand.report.views import view_of

ARMS_SHOWN = 10
# These, and the keys that end in _table, are for reports, and would swamp a line of JSON.
_TABLES = ("curve", "eliminated", "last_pulls")
plain = wording.printable


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    table = Table(box=None, pad_edge=False)
    for number, title in enumerate(header):
        table.add_column(title, justify="left" if number < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    console.print(table)


def print_json(results: Iterable[Result]) -> None:
    for result in results:
        print(
            jsonlib.dumps({key: value for key, value in result.items() if key not in _TABLES and key[-6:] != "_table"})
        )


def print_results(results: Result | list[Result], *, json: bool) -> None:
    listed = results if isinstance(results, list) else [results]
    if json:
        print_json(listed)
    elif "runs" in listed[0]:
        sweep = Sweep(listed)
        header, rows, text_columns = sweep.table()
        print_table(header, rows, text_columns=text_columns)
        print(f"\n{plain(sweep.note())}")
    else:
        _print_experiment(listed[0])


def print_listing(entries: list[Result], *, json: bool) -> None:
    """Not a Rich table, which takes a minute to lay out 100,000 rows."""
    if json:
        print_json(entries)
        return
    width = max((len(entry.name) for entry in entries), default=0)
    if not entries:
        print("The server holds no experiments.")
    for entry in entries:
        print(
            f"{entry.name:{width}}  {entry.state:8}  {entry.algorithm:13} {entry.arms:7,} arms {entry.pulls:15,} pulls"
        )


def _print_experiment(result: Result) -> None:
    view = view_of(result)
    print(*filter(None, [view.series_note(), plain(view.answer())]), sep="\n", end="\n\n")
    if result.best_arm is not None:
        shown, columns = view.leading_arms(ARMS_SHOWN), view.arm_columns()
        names = (wording.clipped(arm) + (" (retired)" if arm in result.get("retired", ()) else "") for arm in shown)
        rows = (
            (name, *view.arm_cells(arm), *(cell(arm) for cell in columns.values()))
            for name, arm in zip(names, shown, strict=True)
        )
        print_table(("arm", "pulls", "mean", "95% interval", "chance best", *columns), rows)
        hidden = len(result.p_best) - len(shown)
        print(f"and {hidden:,} more\n" if hidden else "")
    figures = list(view.figures())
    width = max(9, *(len(label) for label, _ in figures))
    for label, text in figures:
        print(f"{label:<{width}} {plain(text)}")
