"""The tables that a spec's `arms` stands for."""

from pathlib import Path

from brigand.common.errors import InputError
from brigand.common.spec.options import Spec, TableInMemory
from brigand.common.spec.tables.arms import ArmsTable, read_arms


def demo_table() -> ArmsTable:
    """Forty arms that crowd toward the top: the worst go in the burn-in, and the rest a few in each phase."""
    means = [round(0.9 - 0.8 * (place / 39) ** 1.3, 4) for place in range(40)]
    return ArmsTable([f"arm-{number:02}" for number in range(1, 41)], [means[(17 * arm + 9) % 40] for arm in range(40)])


def tables_of(spec: Spec) -> list[ArmsTable]:
    """One table for each task."""
    if isinstance(spec.arms, Path | TableInMemory):
        source = spec.arms if isinstance(spec.arms, Path) else spec.arms.table
        real = spec.reward_fn is not None
        return read_arms(source, spec.columns, needs_rates=not (real or spec.live), real=real)
    if spec.columns is not None:
        raise InputError("columns says which column of an arms table is which: give the table as --arms FILE")
    if isinstance(spec.arms, dict):
        return [ArmsTable(list(spec.arms), list(spec.arms.values()))]
    if spec.arms is not None:
        return [ArmsTable(spec.arms)]
    if spec.reward_fn or spec.live:
        raise InputError("real rewards need arms of their own: give --arms a,b,c, or --arms FILE for a table")
    return [demo_table()]
