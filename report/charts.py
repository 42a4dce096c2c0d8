"""The geometry of small charts. Places are percentages, so a chart fits any screen while its text keeps its size."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

MOST_POINTS = 120
# As many as page.css has colours.
MOST_SERIES = 8
# Values that span this ratio are drawn on a logarithmic scale, where one is allowed.
WIDE_RATIO = 30
_SUFFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


class Point(NamedTuple):
    x: float
    y: float
    # The ends of a band around y.
    band: Sequence[float] | None = None


class Series(NamedTuple):
    label: str
    points: list[Point]


def series(label: str, rows: Iterable[tuple[float | None, float | None]]) -> Series:
    """Of the rows whose x and y are both known."""
    return Series(label, [Point(x, y) for x, y in rows if x is not None and y is not None])


def _short(value: float, step: float) -> str:
    """With just the digits that tell it from a value one `step` away."""
    if value == 0:
        return "0"
    if step < 1e-6 or step >= 1e15:
        return f"{value:.12g}"
    unit, suffix = next((pair for pair in _SUFFIXES if abs(value) >= pair[0] and step * 10 >= pair[0]), (1, ""))
    decimals = max(-math.floor(math.log10(step / unit) + 1e-9), 0)
    return f"{value / unit:,.{decimals}f}".removesuffix(".0" if suffix else "") + suffix


class LinearAxis:
    def __init__(self, title: str, values: Sequence[float]) -> None:
        low, high = min(values), max(values)
        if 0 < low < high / 2 or 0 < low == high:
            low = 0
        # Differences finer than these are lost in rounding.
        span = max(high - low or abs(high) or 1, abs(high) * 1e-10, 1e-300)
        power = 10.0 ** math.floor(math.log10(span / 5))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 5 >= span)
        if all(float(value).is_integer() for value in values):
            step = max(step, 1)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        self.title, self._low, self._span = title, first * step, (last - first) * step
        self.ticks = {_short(count * step, step): self.place(count * step) for count in range(first, last + 1)}

    def place(self, value: float) -> float:
        return round(100 * (value - self._low) / self._span, 2)


class LogAxis:
    """Zero, as for an algorithm that sends nothing, gets a tick of its own before the powers of ten."""

    def __init__(self, title: str, values: Sequence[float]) -> None:
        first = math.floor(math.log10(min(value for value in values if value > 0)))
        last = math.ceil(math.log10(max(values)))
        stride, has_zero = math.ceil((last - first) / 6), min(values) <= 0
        self.title, self._low, self._high = f"{title} (log scale)", first - stride * has_zero, last
        self.ticks = {"0": 0.0} if has_zero else {}
        powers = (10.0**exponent for exponent in range(first, last + 1, stride))
        self.ticks |= {_short(power, power): self.place(power) for power in powers}

    def place(self, value: float) -> float:
        return round(100 * max(math.log10(value) - self._low, 0) / (self._high - self._low), 2) if value > 0 else 0


def _axis(title: str, values: Sequence[float], may_be_log: bool) -> LinearAxis | LogAxis:
    least = min((value for value in values if value > 0), default=math.inf)
    return (LogAxis if may_be_log and max(values) >= WIDE_RATIO * least else LinearAxis)(title, values)


@dataclass
class Chart:
    title: str
    x: LinearAxis | LogAxis
    y: LinearAxis | LogAxis
    lines: list[Series]
    left_out: int

    def path(self, points: Iterable[Sequence[float]]) -> str:
        return " ".join(f"{self.x.place(x)},{100 - self.y.place(y):.2f}" for x, y, *_ in points)

    def has_room(self, line: Series) -> bool:
        """Whether it is a lone point whose label would not run into that of an earlier one."""
        x, y, _ = line.points[0]
        earlier = (other.points[0] for other in self.lines[: self.lines.index(line)])
        return len(line.points) == 1 and not any(
            abs(self.x.place(x) - self.x.place(point.x)) < 25 and abs(self.y.place(y) - self.y.place(point.y)) < 6
            for point in earlier
        )

    def band(self, line: Series) -> str:
        """Out along the low ends, and back along the high ones."""
        ends = [(point.x, point.band) for point in line.points if point.band]
        return self.path([(x, band[0]) for x, band in ends] + [(x, band[1]) for x, band in reversed(ends)])


def chart(title: str, x: str, y: str, lines: Iterable[Series], *, log: str = "") -> Chart | None:
    """None if there is nothing to draw. `log` names the axes that may be logarithmic: "x", "y" or "xy"."""
    drawn = [Series(line.label, _thinned(line.points)) for line in lines if line.points]
    points = [point for line in drawn[:MOST_SERIES] for point in line.points]
    if not points:
        return None
    across = _axis(x, [point.x for point in points], "x" in log)
    up = _axis(y, [value for point in points for value in (point.y, *(point.band or ()))], "y" in log)
    return Chart(title, across, up, drawn[:MOST_SERIES], len(drawn[MOST_SERIES:]))


def _thinned(points: list[Point]) -> list[Point]:
    return points[: -1 : math.ceil(len(points) / MOST_POINTS)] + points[-1:]
