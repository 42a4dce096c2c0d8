"""Line charts as data. Places are percentages, so a chart fits any screen while its text keeps its size."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from brigand.report.axes import Axis, LinearAxis, LogAxis, PercentAxis, TimeAxis

MOST_POINTS = 120
MOST_MARKS = 50
# A longer label is left to the legend.
LABEL_CHARS = 20
# As many as there are colours and markers.
MOST_SERIES = 8
# Values that span this ratio are drawn on a logarithmic scale, where one is allowed.
WIDE_RATIO = 8


class Point(NamedTuple):
    x: float
    y: float
    # The ends of a band, or an error bar, around y.
    band: Sequence[float] | None = None


class Series(NamedTuple):
    label: str
    points: list[Point]


class Label(NamedTuple):
    """Text beside the point at (x, y), in percentages; moved by (dx, dy) pixels."""

    style: int
    text: str
    x: float
    y: float
    dx: int
    dy: int
    anchor: str


def series(label: str, rows: Iterable[tuple[float | None, float | None]]) -> Series:
    """Of the rows whose x and y are both known."""
    return Series(label, [Point(x, y) for x, y in rows if x is not None and y is not None])


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    # What is drawn: the first few series, thinned.
    lines: list[Series]
    # The number of each one's colour and marker.
    styles: list[int]
    # Every series, whole, and the names of x and y in a table of them.
    data: list[Series]
    columns: tuple[str, str]
    bars: bool
    marks: Sequence[tuple[float, str]]

    @property
    def left_out(self) -> int:
        return len(self.data) - len(self.lines)

    def at(self, x: float, y: float, width: float = 100, height: float = 100) -> tuple[float, float]:
        """From the top left of a plot of this size."""
        return round(self.x.place(x) * width / 100, 2), round((100 - self.y.place(y)) * height / 100, 2)

    def path(self, points: Iterable[Sequence[Any]], width: float = 100, height: float = 100) -> str:
        return " ".join("{},{}".format(*self.at(x, y, width, height)) for x, y, *_ in points)

    def band(self, line: Series, width: float = 100, height: float = 100) -> str:
        """Out along the low ends, and back along the high ones."""
        ends = [(point.x, point.band) for point in line.points if point.band and not self.bars]
        outline = [(x, band[0]) for x, band in ends] + [(x, band[1]) for x, band in reversed(ends)]
        return self.path(outline, width, height)

    def labels_beside(self) -> Iterator[Label]:
        """For a chart with lone points. Series that end in one spot share a label, and one with no room has none."""
        if all(len(line.points) > 1 for line in self.lines):
            return
        spots: dict[tuple[float, float], list[tuple[int, Series]]] = {}
        for style, line in zip(self.styles, self.lines, strict=True):
            at = self.at(*line.points[-1][:2])
            spots.setdefault(next((spot for spot in spots if math.dist(spot, at) < 2.5), at), []).append((style, line))
        taken: list[tuple[float, float]] = []
        for (x, y), group in spots.items():
            text, side = ", ".join(line.label for _, line in group), -1 if x > 70 else 1
            # Above its point or else below it. A label is about 22% of the chart wide, and 5% high.
            for down in (-1, 1) if len(text) <= LABEL_CHARS else ():
                middle = x + 12 * side, y + 3 * down
                if not any(abs(middle[0] - other[0]) < 22 and abs(middle[1] - other[1]) < 5 for other in taken):
                    taken.append(middle)
                    yield Label(group[0][0], text, x, y, 8 * side, 4 + 9 * down, "start" if side > 0 else "end")
                    break

    def rows(self) -> list[dict[str, Any]]:
        x, y = self.columns
        return [
            {"series": line.label, x: point.x, y: point.y} | dict(zip(("low", "high"), point.band or (), strict=False))
            for line in self.data
            for point in line.points
        ]


def chart(
    title: str,
    x: str,
    y: str,
    lines: Iterable[Series],
    *,
    log: str = "",
    bars: bool = False,
    time: bool = False,
    percent: bool = False,
    marks: Sequence[tuple[float, str]] = (),
) -> Chart | None:
    """None if there is nothing to draw.

    `log` names the axes that may be logarithmic: "x", "y" or "xy". `bars` draws the points' bands as error bars. With
    `time`, x is a Unix time; with `percent`, y is a fraction. `marks` are vertical lines, each with a text.
    """
    given = list(lines)
    data = [line for line in given if line.points]
    # A series with no points still takes its colour, so that charts of the same series agree.
    styles = [style for style, line in enumerate(given if len(given) <= MOST_SERIES else data) if line.points]
    drawn = [Series(line.label, _thinned(line.points)) for line in data[:MOST_SERIES]]
    points = [point for line in drawn for point in line.points]
    if not points:
        return None
    xs, ys = [point.x for point in points], [point.y for point in points]
    ends = [end for point in points for end in point.band or ()]
    across: Axis = (TimeAxis if time else LogAxis if "x" in log and _is_wide(xs) else LinearAxis)(x, xs)
    if "y" in log and _is_wide(ys):
        # An error bar that reaches below 0 runs to the foot of the chart.
        up: Axis = LogAxis(y, ys + [end for end in ends if end > 0])
    else:
        up = (PercentAxis if percent else LinearAxis)(y, ys + ends)
    if bars:
        across.pad()
    within = [mark for mark in marks if min(xs) <= mark[0] <= max(xs)]
    return Chart(title, across, up, drawn, styles[:MOST_SERIES], data, (x, y), bars, within[-MOST_MARKS:])


def _is_wide(values: Sequence[float]) -> bool:
    return max(values) >= WIDE_RATIO * min((value for value in values if value > 0), default=math.inf)


def _thinned(points: list[Point]) -> list[Point]:
    return points[: -1 : math.ceil(len(points) / MOST_POINTS)] + points[-1:]
