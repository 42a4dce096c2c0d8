"""Axes: where a value falls, as a percentage of the axis, and the ticks with their labels."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise

_SUFFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
_HOUR, _DAY = 3_600, 86_400
_TIME_STEPS = (1, 5, 15, 30, 60, 300, 900, 1_800, *(n * _HOUR for n in (1, 3, 6, 12)), _DAY, 2 * _DAY)


def _short(value: float, step: float) -> str:
    """With just the digits that tell it from a value one `step` away."""
    if value == 0:
        return "0"
    if step < 1e-6 or step >= 1e15:
        return f"{value:.12g}"
    unit, suffix = next((pair for pair in _SUFFIXES if abs(value) >= pair[0] and step * 10 >= pair[0]), (1, ""))
    decimals = max(-math.floor(math.log10(step / unit) + 1e-9), 0)
    return f"{value / unit:,.{decimals}f}".removesuffix(".0" if suffix else "") + suffix


class Axis:
    title: str
    # Each label's place.
    ticks: dict[str, float]
    _low: float
    _span: float

    def place(self, value: float) -> float:
        return round(100 * (value - self._low) / self._span, 2)

    def text(self, value: float) -> str:
        """A value as it is shown on hover."""
        return f"{value:,.0f}" if abs(value) >= 1_000 else f"{value:.4g}"

    def pad(self) -> None:
        """Leave a margin at each end, so that no point or bar lies on the frame."""
        self.ticks = {label: round(4 + 0.92 * place, 2) for label, place in self.ticks.items()}
        self._low, self._span = self._low - self._span * 4 / 92, self._span / 0.92

    def tick_at(self, values: Sequence[float]) -> None:
        """Label just these values, if their labels would have room."""
        ticks = {f"{value:,.10g}": self.place(value) for value in sorted(set(values))}
        places, widest = list(ticks.values()), max(map(len, ticks))
        if len(ticks) > 1 and min(b - a for a, b in pairwise(places)) >= 3 + 2.5 * widest:
            self.ticks = ticks


class LinearAxis(Axis):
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


class PercentAxis(LinearAxis):
    """For fractions."""

    def __init__(self, title: str, values: Sequence[float]) -> None:
        super().__init__(title, [100 * value for value in values])
        self._low, self._span = self._low / 100, self._span / 100
        self.ticks = {f"{label}%": place for label, place in self.ticks.items()}

    def text(self, value: float) -> str:
        return f"{100 * value:.3g}%"


class LogAxis(Axis):
    """Zero, as for an algorithm that sends nothing, gets a tick of its own before the others."""

    def __init__(self, title: str, values: Sequence[float]) -> None:
        low, high = math.log10(min(value for value in values if value > 0)), math.log10(max(values))
        stride = max(math.ceil((math.ceil(high) - math.floor(low)) / 6), 1)
        # The ends are at 1, 2 or 5 times a power of ten. So are the ticks, if the values are close enough.
        marks = [
            (exponent + math.log10(factor), factor, exponent)
            for exponent in range(math.floor(low), math.floor(high) + 2)
            for factor in (1, 2, 5)
        ]
        first = max(mark[0] for mark in marks if mark[0] <= low)
        last = min(mark[0] for mark in marks if mark[0] >= high)
        marks = [mark for mark in marks if first <= mark[0] <= last]
        if len(marks) > 7:
            marks = [mark for mark in marks if mark[1] == 1][::stride]
        has_zero = min(values) <= 0
        self.title, self._low = f"{title} (log scale)", first - has_zero * (last - first) / 5
        self._span = last - self._low
        self.ticks = {"0": 0.0} if has_zero else {}
        for log, factor, exponent in marks:
            self.ticks[_short(factor * 10.0**exponent, 10.0**exponent)] = super().place(log)

    def place(self, value: float) -> float:
        return super().place(math.log10(value)) if value > 0 else self.ticks.get("0", 0)


class TimeAxis(Axis):
    """For Unix times, which it shows in UTC."""

    def __init__(self, title: str, values: Sequence[float]) -> None:
        low, span = min(values), max(max(values) - min(values), 2)
        self.title, self._low, self._span = f"{title} (UTC)", low, span
        step = next((step for step in _TIME_STEPS if 4 * step >= span), math.ceil(span / 4 / _DAY) * _DAY)
        times = range(math.ceil(low / step) * step, math.floor(low + span) + 1, step)
        by_day = "%Y-%m-%d" if span > 300 * _DAY else "%d %b"
        within_day = "%H:%M:%S" if step < 60 else "%a %H:%M" if span >= _DAY else "%H:%M"
        self.ticks = {_clock(time, within_day if time % _DAY else by_day): self.place(time) for time in times}

    def text(self, value: float) -> str:
        return _clock(value, "%Y-%m-%d %H:%M:%S")


def _clock(time: float, form: str) -> str:
    return datetime.fromtimestamp(time, UTC).strftime(form)
