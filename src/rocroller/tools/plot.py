"""Small charts as inline SVG, so that pages need no plotting library."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rocroller.expr import ceil_div
from rocroller.tools.html import Html, tag

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
WIDTH, HEIGHT = 540, 290
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, WIDTH - 16, 12, HEIGHT - 44

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """`names` are the ticks of an axis of categories, which stand at 0, 1, 2 and so on."""

    title: str
    low: float
    high: float
    logarithmic: bool = False
    names: Sequence[str] = ()

    def share(self, value: float) -> float:
        scale = math.log if self.logarithmic else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def ticks(self) -> Sequence[tuple[float, str]]:
        if self.names:
            return [*enumerate(self.names)][:: ceil_div(len(self.names), 5)]
        if self.logarithmic:
            factors = (1, 2, 5) if self.high / self.low < 100 else (1,)
            values = [factor * 10.0**power for power in range(-9, 12) for factor in factors]
        else:
            rough = (self.high - self.low) / 5
            power = 10.0 ** math.floor(math.log10(rough))
            step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
            values = [step * (math.floor(self.low / step) + i) for i in range(8)]
        return [(value, f"{value:g}") for value in values if self.low <= value <= self.high]


class Plot:
    """Points are in the axes' units. A mark's `hint` shows when it is pointed at."""

    def __init__(self, x: Axis, y: Axis) -> None:
        self._x, self._y = x, y
        self._marks: list[Html] = []
        for value, name in x.ticks():
            self.line([(value, y.low), (value, y.high)], "#e4e8ee")
            self.text((value, y.low), name, dy=16, text_anchor="middle")
        for value, name in y.ticks():
            self.line([(x.low, value), (x.high, value)], "#e4e8ee")
            self.text((x.low, value), name, dx=-6, dy=4, text_anchor="end")

    def line(self, points: Iterable[Point], colour: str, **style: Any) -> None:
        self._add("polyline", points=self._path(points), stroke=colour, fill="none", **style)

    def box(self, corner: Point, opposite: Point, colour: str, hint: str) -> None:
        path = self._path([corner, (corner[0], opposite[1]), opposite, (opposite[0], corner[1])])
        self._add("polygon", tag("title", hint), points=path, stroke=colour, fill=f"{colour}40")

    def dot(self, point: Point, colour: str, hint: str) -> None:
        x, y = self._place(point)
        self._add("circle", tag("title", hint), cx=x, cy=y, r=4, fill=colour)

    def text(self, point: Point, words: str, **style: Any) -> None:
        x, y = self._place(point)
        self._add("text", words, x=x, y=y, **style)

    def svg(self) -> Html:
        across, up = (_LEFT + _RIGHT) / 2, (_TOP + _BOTTOM) / 2
        turned = f"translate(12 {up}) rotate(-90)"
        titles = [
            tag("text", self._x.title, x=across, y=HEIGHT - 8, text_anchor="middle"),
            tag("text", self._y.title, transform=turned, text_anchor="middle"),
        ]
        return tag("svg", self._marks, titles, width=WIDTH, viewBox=f"0 0 {WIDTH} {HEIGHT}")

    def _add(self, name: str, *children: Any, **attributes: Any) -> None:
        self._marks.append(tag(name, *children, **attributes))

    def _place(self, point: Point) -> Point:
        x = _LEFT + self._x.share(point[0]) * (_RIGHT - _LEFT)
        return round(x, 1), round(_BOTTOM - self._y.share(point[1]) * (_BOTTOM - _TOP), 1)

    def _path(self, points: Iterable[Point]) -> str:
        return " ".join("{},{}".format(*self._place(point)) for point in points)
